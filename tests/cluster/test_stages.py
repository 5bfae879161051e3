"""Workers with `pipeline_parallel` give one stage's tokens and logprobs, bit for bit."""

import asyncio
from dataclasses import replace

import pytest

from kvbaton.engine.config import Config
from kvbaton.engine.errors import ConfigError, StartError
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.stages import split_into_stages
from kvbaton.engine.model.weights import WeightReader
from kvbaton.engine.request import Request
from kvbaton.engine.runtime.load import vector_paths
from kvbaton.planner.sizing.presets import PRESETS
from tests.adapters import random_adapter
from tests.checkpoints import tiny_checkpoint

from .conftest import tokens
from .streams import answers, check_through_preemption_and_a_kill
from .test_families import REQUESTS, SAMPLED
from .threads import load_worker, running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

SHORT = [Request(request.prompt, 12, request.sampling) for request in REQUESTS[2:4]]
SCORED = Request(tuple(tokens(7, 50)), 2, SAMPLED, score_prompt=True)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return open_checkpoint(str(tiny_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=5)))[0]


def answered(checkpoint, nodes, requests, **settings):
    async def answer():
        async with running(checkpoint, nodes, **settings) as (driver, _):
            return await answers(driver, requests), await driver.status()

    return asyncio.run(answer())


def test_batch_chunk_handoff_cache_hit_preemption_fork_and_kill(deep):
    requests = [*REQUESTS, SCORED]
    expected, _ = answered(deep, "a", requests, kv={"block_size": 16, "memory": "4MiB"})

    async def check():
        leaders = []
        settings = {"chunk_tokens": 7, "pipeline_parallel": 3, "kv": {"block_size": 16, "memory": "72KiB"}}
        async with running(deep, "ab", leaders=leaders, **settings) as (driver, _):
            await check_through_preemption_and_a_kill(driver, leaders, requests, expected)

    asyncio.run(check())


@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel": 2},
        {"kv": {"dtype": "int4"}},
        {"kv": {"window": 20, "sink_tokens": 4}},
        {"quantization": "int8"},
    ],
    ids=str,
)
def test_stages_change_no_bit_under(deep, settings):
    settings = settings | {"kv": {"block_size": 16, "memory": "1MiB"} | settings.get("kv", {})}
    expected, _ = answered(deep, "a", SHORT, **settings)
    assert answered(deep, "aa", SHORT, pipeline_parallel=2, chunk_tokens=9, **settings)[0] == expected


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text", "gemma4_text", "gpt_oss", "granitemoe"])
def test_stages_change_no_bit_of(saved, family):
    checkpoint, _ = open_checkpoint(str(saved(family)))
    expected, _ = answered(checkpoint, "a", SHORT)
    assert answered(checkpoint, "aa", SHORT, pipeline_parallel=2)[0] == expected


def test_an_adapter_applies_in_every_stage(deep, tmp_path):
    adapters = {"tuned": str(random_adapter(tmp_path, deep.spec.tensors))}

    async def answer(**settings):
        async with running(deep, "a", adapters=adapters, **settings) as (driver, _):
            adapted = Request(REQUESTS[2].prompt, 8, SAMPLED, adapter=driver.info.adapters["tuned"])
            return await answers(driver, [adapted, Request(adapted.prompt, 8, SAMPLED)])

    adapted, plain = asyncio.run(answer())
    assert adapted != plain and asyncio.run(answer(pipeline_parallel=2)) == [adapted, plain]


def test_every_stage_finds_its_disk_cache_again(deep, tmp_path):
    settings = {"pipeline_parallel": 2, "kv": {"block_size": 16, "disk_path": str(tmp_path), "disk_size": "4MiB"}}
    request = Request(tuple(tokens(2, 200)), 30, SAMPLED)
    expected, _ = answered(deep, "a", [request], **settings)
    found, status = answered(deep, "a", [request], **settings)
    assert found == expected and status["totals"]["cached_tokens"] == 192


def test_a_stage_reads_only_its_own_weights(deep, monkeypatch):
    names_by_reader, read_matrix = {}, WeightReader.read_matrix

    def recording(self, tensor):
        names_by_reader.setdefault(self, set()).add(tensor.name)
        return read_matrix(self, tensor)

    monkeypatch.setattr(WeightReader, "read_matrix", recording)
    last, first = load_worker(deep, Config.parse({"model": "tiny", "pipeline_parallel": 2, "max_batch": 1}))
    one, other = names_by_reader.values()
    assert not one & other and abs(len(one) - len(other)) <= 7
    assert first.info.block_slice.layers.stop == last.info.block_slice.layers.start
    assert first.info.num_blocks == last.info.num_blocks


def test_layers_are_cut_by_weight_and_the_last_stage_is_let_off_for_the_head():
    assert split_into_stages(PRESETS["llama-3-70b"], 4) == [range(20), range(20, 40), range(40, 60), range(60, 80)]
    small = replace(PRESETS["llama-3-8b"], layers=PRESETS["llama-3-8b"].layers[:8])
    small = replace(small, tensors=replace(small.tensors, layers=small.tensors.layers[:8]))
    assert split_into_stages(small, 2) == [range(5), range(5, 8)]
    assert split_into_stages(small, 8) == [range(layer, layer + 1) for layer in range(8)]


@pytest.mark.parametrize(
    ("family", "num_stages", "cause"),
    [("llama", 3, "has only 2 layers"), ("qwen3_next", 2, "recurrent state"), ("gemma4", 2, "whose KV it reads")],
)
def test_a_model_that_cannot_be_cut_is_refused(saved, family, num_stages, cause):
    with pytest.raises(StartError, match=cause):
        split_into_stages(open_checkpoint(str(saved(family)))[0].spec, num_stages)


def test_speculation_is_refused_only_where_stages_decode():
    settings = {"model": "any", "speculation": {"draft": "ngram"}}
    assert Config.parse(settings | {"prefill": {"pipeline_parallel": 2}}).has_stages
    with pytest.raises(ConfigError, match="decode in stages"):
        Config.parse(settings | {"pipeline_parallel": 2})
