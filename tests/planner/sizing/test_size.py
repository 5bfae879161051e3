import json

import pytest

from kvbaton.cli import main
from kvbaton.planner.sizing.presets import PRESETS
from tests.checkpoints import tiny_checkpoint
from tests.engine.harness import NATIVE, load


@pytest.fixture
def size(capsys):
    def run(*arguments):
        assert main(["size", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_llama_3_8b(size):
    found = size("llama-3-8b", "--device", "h100", "--link-gb-s", 50)
    assert (found["token_bytes"], found["sequence_bytes"], found["batch_bytes"]) == (131_072, 512 << 20, 16 << 30)
    assert found["handoff_ms"] == pytest.approx(10.7, abs=0.05)
    assert found["largest_batch"] == found["num_blocks"] * found["block_size"] // 4096
    saved = {variant["name"]: variant["saved_share"] for variant in found["variants"]}
    assert saved == pytest.approx(
        saved
        | {
            "no paging: 131,072 tokens reserved for each": -31,
            "a shared prefix of 2,048 tokens": 31 / 64,
            "kv.window: 1024": 0.75,
            "kv.dtype: int4": 1 - 66 / 256,
            "tensor_parallel: 4": 0.75,
        },
        abs=1e-4,
    )


PUBLISHED_BILLIONS = (8.03, 70.6, 7.62, 72.7, 8.19, 32.8, 30.5, 235, 79.7, 8.95, 34.7, 671)
PUBLISHED_BILLIONS += (7.24, 46.7, 14.66, 27.0, 20.9, 116.8)


@pytest.mark.parametrize(("preset", "billions"), [*zip(PRESETS, PUBLISHED_BILLIONS, strict=True)])
def test_presets_have_their_published_weights(size, preset, billions):
    assert size(preset, "--device", "h200")["weight_bytes"] / 2e9 == pytest.approx(billions, rel=0.002)


@pytest.mark.skipif(not NATIVE, reason="the native kernels are not built")
@pytest.mark.parametrize("kv_dtype", ["auto", "int4"])
def test_it_agrees_with_a_pool_and_needs_no_weights(size, tmp_path, kv_dtype):
    folder = tiny_checkpoint(tmp_path)
    runner = load(folder, NATIVE[0], block_size=16, kv={"dtype": kv_dtype, "memory": "1MB"})
    (folder / "model.safetensors").unlink()
    found = size(folder, "--kv-dtype", kv_dtype, "--kv-memory", "1MB", "--kv-block-size", 16)
    assert (found["num_blocks"], found["pool_bytes"]) == (runner.info.num_blocks, runner.pool.nbytes)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["llama-9"], "the presets are llama-3-8b"),
        (["llama-3-8b", "--device", "tpu"], "no data sheet for 'tpu'"),
        (["mistral-7b", "--tokens", "40000"], "which is 32,768"),
        (["llama-3-8b", "--prefix", "4096"], "must be shorter"),
        (["llama-3-8b", "--kv-dtype", "int3"], "kv.dtype"),
    ],
)
def test_bad_input_names_its_cause(capsys, arguments, cause):
    assert main(["size", *arguments]) == 1
    assert cause in capsys.readouterr().err


def test_the_table_says_when_nothing_fits(capsys):
    assert main(["size", "llama-3-70b", "--device", "l4"]) == 0
    assert "no room for one" in capsys.readouterr().out


def test_sliding_layers_count_for_one_window(size):
    found = size("gpt-oss-20b", "--device", "h100", "--tokens", 8192)
    layer_bytes = 2 * 8 * 64 * 2
    assert found["sequence_bytes"] == 12 * (8192 + 128) * layer_bytes


def test_a_latent_is_stored_once_whatever_the_ranks(size):
    for num_ranks in (1, 8):
        assert size("deepseek-v3", "--device", "h200", "--tensor-parallel", num_ranks)["token_bytes"] == 61 * 576 * 2


def test_a_recurrent_state_counts_once_for_each_sequence(size):
    found = size("qwen3.5-35b-a3b", "--device", "h200", "--tokens", 1024)
    assert found["token_bytes"] == 20 << 10
    assert 60 << 20 < found["state_bytes"] < 70 << 20
    assert found["sequence_bytes"] == 1024 * found["token_bytes"] + found["state_bytes"]


@pytest.mark.parametrize(("quantization", "share"), [("int8", 0.531), ("int4", 0.341), ("fp8", 0.516)])
def test_quantized_weights_leave_more_for_the_pool(size, quantization, share):
    plain = size("llama-3-8b", "--device", "h100")
    found = size("llama-3-8b", "--device", "h100", "--quantization", quantization)
    assert found["weight_bytes"] / plain["weight_bytes"] == pytest.approx(share, abs=0.001)
    assert found["pool_bytes"] > plain["pool_bytes"]


def test_how_long_a_context_each_place_holds(size):
    pool, host, disk = size("llama-3-8b", "--device", "h100", "--kv-memory", "1GiB", "--kv-host-memory", "4GiB")[
        "contexts"
    ]
    assert (pool["tokens"], pool["tier_bytes"]) == (8192, 0)
    assert (host["tokens"], host["tier_bytes"]) == (8192 + 32_768, 4 << 30)
    assert (disk["tokens"], disk["tier_bytes"]) == (131_072, (16 << 30) - (512 << 20))  # as the model's limit needs
    assert host["read_ms"] == pytest.approx((4 << 30) / 20e6 + pool["read_ms"], abs=0.01)
    assert disk["sparse_read_ms"] < disk["read_ms"] / 100
    assert [each["place"] for each in size("llama-3-8b", "--device", "h100")["contexts"]] == ["pool"]
