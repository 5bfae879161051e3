"""The runner's contract: what it settles on, what a step returns, and its KV operations."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.engine.errors import StartError
from kvbaton.engine.request import Sampling
from kvbaton.engine.step import Row, RowResult, SampleRequest, StepPlan
from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.engine.harness import BACKENDS, NATIVE, assert_matches, load, logits, prompt, tables

GREEDY = SampleRequest(Sampling(), 0)
TOKENS = prompt(100)
native = pytest.mark.skipif(not NATIVE, reason="the native kernels are not built")


@pytest.mark.parametrize("path", BACKENDS)
def test_a_step_samples_and_scores_the_right_rows(llama, path):
    runner = load(llama, path)
    decoding, chunked, scored, short = tables(runner, 100, 100, 100, 100)
    expected = logits(runner, TOKENS, decoding)
    rows = (
        Row(0, 99, TOKENS[99:], decoding, GREEDY),
        Row(1, 0, TOKENS[:30], chunked),
        Row(2, 0, TOKENS[:80], scored, GREEDY, score_ids=TOKENS[1:80], num_score_logprobs=2),
        Row(3, 0, TOKENS[:5], short, GREEDY),
    )
    runner.launch(StepPlan(rows))
    results = runner.collect()
    best = expected.argmax(-1).tolist()
    assert [result.token_id for result in results] == [best[99], None, best[79], best[4]]
    assert [len(result.scores) for result in results] == [0, 0, 79, 0]
    chosen = expected.log_softmax(-1)[range(79), TOKENS[1:80]]
    assert [score.chosen for score in results[2].scores] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert [score.top[0][0] for score in results[2].scores] == best[:79]

    runner.launch(StepPlan((Row(1, 30, TOKENS[30:40], chunked),)))
    assert runner.collect() == [RowResult()]


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("block_size", [4, 16])
def test_lookup_copy_and_reset(llama, path, block_size):
    runner = load(llama, path, block_size=block_size)
    blocks, copies = tables(runner, 40, 40)
    expected = logits(runner, TOKENS[:40], blocks)
    with torch.no_grad():
        cache = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)(torch.tensor([TOKENS[:37]]))
    for index, layer in enumerate(cache.past_key_values.layers):
        for found, theirs in zip(runner.lookup(index, blocks, 37), (layer.keys, layer.values), strict=True):
            assert_matches(found.float().flatten(1), theirs[0].transpose(0, 1).flatten(1), path)

    for source, target in zip(blocks, copies, strict=True):
        runner.copy_block(source, target)
    runner.pool[list(blocks)] = 0xFF
    assert_matches(logits(runner, TOKENS[:40], copies, start=37), expected[37:], None)

    runner.reset()
    assert not any(part.any() for part in runner.lookup(1, copies, 40))


@pytest.mark.parametrize("path", BACKENDS)
def test_auto_and_given_settings(llama, path):
    runner = load(llama, path, block_size=None, memory=None, max_batch=3)
    assert runner.info.block_size <= 64
    assert runner.info.num_blocks * runner.info.block_size == 3 * 2048  # no more than a full batch can use
    runner = load(llama, path, block_size=5, memory=100_000, chunk_tokens=9)
    block_bytes = 5 * 2 * 2 * 2 * 16 * (2 if path else 4)
    assert runner.pool.shape == (100_000 // block_bytes, block_bytes)
    assert (runner.info.num_blocks, runner.info.chunk_tokens) == (100_000 // block_bytes, 9)


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        (None, {"max_model_len": 2049}, "2049.*only 2048"),
        (None, {"memory": 1000}, "raise kv.memory"),
        ("sve", {}, "cannot run the vector path sve"),
    ],
)
def test_impossible_settings(llama, path, settings, message):
    with pytest.raises(StartError, match=message):
        load(llama, path, **settings)


@native
def test_a_slow_backend_is_announced(llama, tmp_path):
    assert (load(llama, NATIVE[0]).info.backend, load(llama, NATIVE[0]).info.notices) == (f"cpu ({NATIVE[0]})", ())
    for runner, reason in [
        (load(llama, None), "compiler"),
        (load(llama, NATIVE[0], dtype="float32"), "float32"),
        (load(tiny_checkpoint(tmp_path, head_dim=578), NATIVE[0]), "head_dim"),
    ]:
        (notice,) = runner.info.notices
        assert runner.info.backend == "reference" and "slow" in notice and reason in notice


def test_fingerprint_changes_with_all_that_changes_a_block(llama, tmp_path):
    def fingerprint(model=llama, path=None, **settings):
        return load(model, path, **settings).info.fingerprint

    assert fingerprint() == fingerprint(tiny_checkpoint(tmp_path / "same"), threads=2, memory="1MiB", max_batch=2)
    different = [
        fingerprint(),
        fingerprint(tiny_checkpoint(tmp_path / "same", seed=1)),
        fingerprint(tiny_checkpoint(tmp_path / "theta", rope_theta=5e5)),
        fingerprint(tiny_checkpoint(tmp_path / "window", "mistral", sliding_window=8)),
        fingerprint(kv={"window": 9}),
        fingerprint(kv={"window": 9, "sink_tokens": 1}),
        fingerprint(block_size=32),
        fingerprint(dtype="bfloat16"),
        *(fingerprint(path=path) for path in NATIVE),
    ]
    assert len(set(different)) == len(different)


@native
@pytest.mark.parametrize(
    ("token_id", "block", "message"), [(VOCAB_SIZE, 0, "vocabulary"), (-1, 0, "vocabulary"), (0, 10**6, "pool")]
)
def test_native_kernels_refuse_ids_out_of_range(llama, token_id, block, message):
    with pytest.raises(ValueError, match=message):
        load(llama, NATIVE[0]).launch(StepPlan((Row(0, 0, (token_id,), (block,)),)))
