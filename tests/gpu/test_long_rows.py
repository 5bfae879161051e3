"""The GPU path over an overflow, staged and on the host, and with sparse attention."""

import pytest
import torch

from kvbaton.engine.backends.cuda import overflow, paged
from kvbaton.engine.backends.cuda.overflow import Rates, Way
from kvbaton.engine.errors import StartError
from kvbaton.engine.model import calibration
from kvbaton.engine.step import StepPlan
from tests.engine import harness as on_cpu
from tests.engine.harness import logits, oracle, prompt, row, sparse_logits, tables, with_overflow

from .harness import assert_close, load
from .test_invariance import even_products  # noqa: F401

TOKENS = prompt(52)


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    """Of 16 tokens, which is a float32 tile of keys."""
    monkeypatch.setattr(overflow, "_PIECE_BYTES", 1)
    monkeypatch.setattr(paged, "_SEGMENT_KEYS", 16)
    monkeypatch.setattr(paged, "_MAX_KEY_TILE", 16)


def in_two_steps(runner, table):
    return logits(runner, TOKENS, table, chunk=len(TOKENS) - 1)


@pytest.mark.parametrize(("tier", "kv_dtype"), [("host", "auto"), ("disk", "int4")])
def test_staging_keeps_the_bits_of_an_invariant_attention(llama, gpu, monkeypatch, tier, kv_dtype):
    monkeypatch.setattr(calibration, "_MAX_TOKENS", 4 if gpu else 320)  # the interpreter is slow
    runner = load(llama, dtype="float32", max_batch=1, batch_invariant=True, kv={"block_size": 4, "dtype": kv_dtype})
    expected = in_two_steps(runner, tables(runner, len(TOKENS), seed=1)[0])
    assert torch.equal(in_two_steps(*with_overflow(runner, tier, 2, 11)), expected)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"], ids=["groups and sink logits", "latents"])
def test_a_long_row_beside_a_short_one(saved, gpu, family):
    runner, table = with_overflow(load(saved(family), dtype="float32", kv={"block_size": 4}), "host", 2, 3)
    short = tuple(block for block in range(runner.info.num_blocks) if block not in table)[: runner.info.num_groups]
    found = runner.logits(StepPlan((row(TOKENS[:1], short), row(TOKENS[:19], table))))
    assert_close(found, oracle(saved(family), TOKENS[:19], attention="eager")[[0, *range(19)]], "float32")


@pytest.mark.skipif(not on_cpu.NATIVE, reason="the native kernels are not built")
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_native_kernels_attend_where_the_kv_lies(saved, gpu, monkeypatch, family):
    runner, table = with_overflow(
        load(saved(family), dtype="bfloat16", max_batch=1, kv={"block_size": 4}), "host", 2, 11
    )
    logits(runner, TOKENS[:-1], table)
    gather, staged, found = overflow.OverflowAttention._gather, {way: [] for way in Way}, {}
    for way in Way:
        monkeypatch.setattr(Rates, "choose", lambda self, way=way: way)
        monkeypatch.setattr(
            overflow.OverflowAttention, "_gather", lambda *args, way=way: staged[way].extend(args[-1]) or gather(*args)
        )
        found[way] = logits(runner, TOKENS, table, start=len(TOKENS) - 1)
    assert_close(found[Way.ON_HOST], found[Way.STAGED], "bfloat16", factor=0.5)
    assert set(staged[Way.STAGED]) - set(staged[Way.ON_HOST]) == set(table[4:12])


def test_the_quicker_way_is_taken_and_the_other_is_tried_again():
    rates, key_s, taken = Rates(), {Way.STAGED: 3.0, Way.ON_HOST: 1.0}, []
    for step in range(6000):
        if step == 2000:
            key_s[Way.STAGED] = 0.5
        taken.append(rates.choose())
        rates.observe(taken[-1], key_s[taken[-1]])
    assert 1 < taken[:2000].count(Way.STAGED) < 10
    assert taken[-2000:].count(Way.ON_HOST) < 10


def test_sparse_rows_over_an_overflow(llama, gpu):
    kv = {"sparse_tokens": 8, "block_size": 2}
    runner, table = with_overflow(load(llama, dtype="float32", max_batch=1, kv=kv), "disk", 2, 8)
    reference = on_cpu.load(llama, None, kv=kv)
    expected = sparse_logits(reference, TOKENS[:20], tables(reference, 20)[0], 15)
    assert_close(sparse_logits(runner, TOKENS[:20], table, 15, chunk=4), expected, "float32")


def test_sparse_attention_is_not_invariant_there(llama, machine):
    with pytest.raises(StartError, match="not batch_invariant"):
        load(llama, batch_invariant=True, kv={"sparse_tokens": 128})
