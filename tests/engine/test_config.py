import json
import re
from pathlib import Path

import pytest

from kvbaton import ConfigError
from kvbaton.engine import vllm_options
from kvbaton.engine.config import Config, key_types, num_prefill_workers

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("ratio", "workers", "prefill"),
    [("1:3", 4, 1), ("1:3", 2, 1), ("9:1", 4, 3), ("1:1", 8, 4), (None, 2, 1), ("1:1", 1, 0), ("colocated", 4, 0)],
)
def test_the_ratio_is_rounded_keeping_one_of_each(ratio, workers, prefill):
    assert num_prefill_workers(ratio, workers) == prefill


def test_only_live_keys_change():
    config = Config.parse({"model": "m", "workers": 4, "slo": {"ttft_ms": 5}, "kv": {"block_size": 8}})
    changed = config.changed({"ratio": "3:1", "slo": {"gap_ms": 7}, "model": "m", "kv": {"block_size": 8}})
    assert (changed.workers, changed.ratio, changed.slo.ttft_ms, changed.slo.gap_ms) == (4, "3:1", 5, 7)
    with pytest.raises(ConfigError, match=r"model, kv\.memory needs a restart"):
        config.changed({"ratio": "3:1", "model": "other", "kv": {"memory": "1GB"}})


def test_a_range_of_workers_and_an_automatic_ratio():
    config = Config.parse({"model": "m", "ratio": "Auto", "workers": {"min": 2, "max": 8}})
    assert (config.ratio, config.written_workers, config.most_workers) == ("auto", 2, 8)
    assert Config.parse(config.model_dump()) == config
    fixed = config.changed({"workers": 3})
    assert (fixed.written_workers, fixed.most_workers) == (3, 3)
    assert fixed.changed({"workers": {"min": 2, "max": 8}}) == config
    assert Config.parse({"model": "m", "ratio": "auto"}).written_workers is None


def test_every_key_is_documented():
    documented = set(re.findall(r"^\| `([a-z_.]+)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE))
    keys = {"workers", "adapters"}
    for name, value in Config(model="m", workers={"max": 2}).model_dump().items():
        keys |= {f"{name}.{key}" for key in value} if isinstance(value, dict) else {name}
    assert documented == keys


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("tensor-parallel-size", "write it as 'tensor_parallel'"),
        ("gpu_memory_utilization", "write it as 'kv.gpu_memory_utilization'"),
        ("enable_prefix_caching", "none is needed: prefixes are always cached"),
        ("max-model-len", "did you mean 'max_model_len'"),
    ],
)
def test_a_key_of_vllms_gets_a_hint(key, hint):
    with pytest.raises(ConfigError, match=hint):
        Config.parse({"model": "m", key: "1"})


def test_hints_name_real_keys_and_are_documented():
    page = (ROOT / "docs/from-vllm.md").read_text()
    assert set(vllm_options.EQUIVALENTS.values()) <= key_types().keys()
    for name in (*vllm_options.EQUIVALENTS, *vllm_options.ADVICE):
        assert name not in key_types() and f"`--{name.replace('_', '-')}`" in page


@pytest.mark.parametrize(("written", "names"), [(None, ("m",)), ("a", ("a",)), (["a", "b"], ("a", "b"))])
def test_served_names(written, names):
    config = Config.parse({"model": "m", "served_model_name": written})
    assert config.served_names == names
    assert config.changed(json.loads(config.model_dump_json(exclude={"ratio"}))).served_names == names


@pytest.mark.parametrize("written", [[], "", ["a", ""]])
def test_an_empty_served_name_is_refused(written):
    with pytest.raises(ConfigError, match="served_model_name"):
        Config.parse({"model": "m", "served_model_name": written})


def test_origins_are_spelt_as_browsers_send_them():
    def origins(written):
        return Config.parse({"model": "m", "server": {"cors_origins": written}}).server.cors_origins

    assert origins(["HTTPS://Chat.example/", "http://localhost:3000"]) == (
        "https://chat.example",
        "http://localhost:3000",
    )
    assert (origins("*"), origins(None)) == (("*",), ())
    with pytest.raises(ConfigError, match="should list origins"):
        origins(["chat.example"])


POOLS = {"model": "m", "tensor_parallel": 2, "prefill": {"workers": {"max": 4}, "tensor_parallel": 4}}


def test_a_pool_takes_the_degrees_that_it_leaves_out_from_the_top():
    config = Config.parse(POOLS)
    assert [config.of_pool(name).tensor_parallel for name in config.pool_names] == [4, 2]
    assert config.of_pool("prefill").of_pool("decode").tensor_parallel == 2
    assert (config.written_workers, config.most_workers, config.reslices, config.shares_cores) == (2, 5, True, False)


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        ({"ratio": "2:3"}, [(2, 2), (3, 3)]),
        ({"decode": {"workers": {"min": 2, "max": 6}}}, [(1, 4), (2, 6)]),
        (POOLS | {"ratio": None, "slo": {"gap_ms": 50}}, [(1, 4), (1, 1)]),
    ],
)
def test_pools_change_size_live(changes, counts):
    config = Config.parse(POOLS).changed(changes)
    assert [config.count_range(name) for name in config.pool_names] == counts
    assert config.of_pool("prefill").tensor_parallel == 4


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        (POOLS | {"ratio": "1:1"}, {}, "give prefill.workers and decode.workers instead"),
        (POOLS | {"decode": {"resources": {"gpu": 1}}}, {}, "only custom resources"),
        (POOLS | {"decode": {"acelerator": "H100"}}, {}, "did you mean 'decode.accelerator'"),
        (POOLS, {"ratio": "auto"}, "has a pool for each role"),
        (POOLS, {"workers": 3}, "has a pool for each role"),
        (POOLS, {"prefill": {"tensor_parallel": 1}}, "changing prefill.tensor_parallel needs a restart"),
        ({"model": "m"}, {"prefill": {"workers": 2}}, "changing prefill.workers needs a restart"),
    ],
)
def test_what_pools_refuse(settings, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        Config.parse(settings).changed(changes)
