"""Handoffs between pools that divide the model in different ways, on real ranks and links."""

import asyncio

import pytest
import torch

from kvbaton.engine.config import Config
from kvbaton.engine.errors import StartError
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from tests.engine.harness import oracle

from .conftest import tokens
from .streams import answers
from .threads import load_worker, running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

REQUEST = Request(tuple(tokens(1, 75)), 6, Sampling(num_logprobs=275))
ONE, TWO_RANKS, TWO_STAGES = {}, {"tensor_parallel": 2}, {"pipeline_parallel": 2}


def handed_off(folder, nodes, prefill, decode, **settings):
    async def answer():
        checkpoint, _ = open_checkpoint(str(folder))
        async with running(checkpoint, nodes, prefill=prefill, decode=decode, chunk_tokens=32, **settings) as (
            driver,
            _,
        ):
            (found,) = await answers(driver, [REQUEST])
            totals = (await driver.status())["totals"]
            assert totals["blocks_moved"] >= 5 and not (totals["failed_transfers"] or totals["recomputed_handoffs"])
            return found

    return asyncio.run(answer())


def assert_matches_transformers(folder, found, tolerance):
    output = [update.token_id for update in found]
    expected = oracle(folder, (*REQUEST.prompt, *output[:-1]))[-len(output) :].log_softmax(dim=1)
    actual = torch.tensor([[logprob for _, logprob in sorted(update.logprobs.top)] for update in found])
    centered = expected - expected.mean(dim=1, keepdim=True)
    assert ((actual - expected).norm(dim=1) / centered.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("native", [True, False], ids=["native", "reference"])
@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["shared memory", "gloo"])
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [(TWO_RANKS, ONE), (ONE, TWO_RANKS), (TWO_STAGES, ONE), (TWO_RANKS, TWO_STAGES), (TWO_STAGES | TWO_RANKS, ONE)],
    ids=str,
)
def test_a_handoff_between_degrees_matches_transformers(saved, prefill, decode, nodes, native):
    found = handed_off(saved("llama"), nodes, prefill, decode, native=native)
    assert_matches_transformers(saved("llama"), found, 0.06 if native else 1e-3)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text"], ids=["a latent on every rank", "groups of layers"])
@pytest.mark.parametrize(("prefill", "decode"), [(TWO_RANKS, TWO_STAGES), (ONE, TWO_RANKS), (TWO_RANKS, ONE)], ids=str)
def test_other_kinds_of_kv_are_sliced_too(saved, family, prefill, decode):
    assert_matches_transformers(saved(family), handed_off(saved(family), "ab", prefill, decode, native=False), 1e-3)


@pytest.mark.parametrize("native", [True, False], ids=["native", "reference"])
def test_quantized_kv_is_sliced_with_its_scales(saved, native):
    kv = {"block_size": 16, "memory": "1MiB", "dtype": "int8"}
    found = handed_off(saved("llama"), "ab", TWO_STAGES, TWO_RANKS, native=native, kv=kv)
    assert_matches_transformers(saved("llama"), found, 0.06)


@pytest.mark.parametrize("group", [ONE, TWO_RANKS], ids=str)
def test_pools_that_differ_only_in_stages_keep_the_same_bits(saved, group):
    expected = handed_off(saved("llama"), "aa", group, group)
    assert handed_off(saved("llama"), "aa", group | TWO_STAGES, group) == expected
    assert handed_off(saved("llama"), "ab", group, group | TWO_STAGES) == expected


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_text"])
def test_kv_that_cannot_be_sliced_is_refused(saved, family):
    config = Config.parse({"model": "tiny", "decode": TWO_RANKS})
    with pytest.raises(StartError, match="cannot be sliced anew"):
        load_worker(open_checkpoint(str(saved(family)))[0], config.of_pool("prefill"))
