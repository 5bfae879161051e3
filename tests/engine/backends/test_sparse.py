"""`kv.sparse_tokens`, against transformers with the rule written as a mask."""

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvbaton.engine.config import Config
from kvbaton.engine.errors import ConfigError, StartError
from tests.engine.harness import BACKENDS, NATIVE, load, logits, oracle, prompt, sparse_logits, tables, with_overflow
from tests.families import FAMILIES

TOKENS, FIRST = prompt(330), 290
NUM_READ, NUM_LATEST = 6, 2


def sparse_runner(model, path, block_size=16, **settings):
    return load(model, path, block_size=block_size, kv={"sparse_tokens": NUM_READ * block_size}, **settings)


def sparse_oracle(model, block_size):
    def attend(module, queries, keys, values, mask, **options):
        group = queries.shape[1] // keys.shape[1]
        mask = torch.ones(queries.shape[1], len(TOKENS), len(TOKENS), dtype=torch.bool).tril()
        for position in range(FIRST, len(TOKENS)):
            candidates = range(1, position // block_size + 1 - NUM_LATEST)
            for head, own_keys in enumerate(keys[0]):
                heads = slice(head * group, (head + 1) * group)
                blocks = own_keys[: position // block_size * block_size].unflatten(0, (-1, block_size))
                low, high = blocks.aminmax(dim=1, keepdim=True)
                step = (high - low) / 4
                sketched = (low + step / 2).bfloat16() + ((blocks - low) / step).floor().clamp(max=3) * step.bfloat16()
                scores = (sketched @ queries[0, heads, position].T).amax(1)
                merits = (scores - scores.amax(0)).amax(1)[candidates]
                for unread in merits.argsort(descending=True)[NUM_READ - NUM_LATEST - 1 :]:
                    mask[heads, position, candidates[unread] * block_size :][:, :block_size] = False
        return sdpa_attention_forward(module, queries, keys, values, mask[None], **options)

    AttentionInterface.register("sparse", attend)
    return oracle(model, TOKENS, attention="sparse")[FIRST:]


def errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("block_size", [16, 5])
def test_it_follows_the_rule(saved, path, block_size):
    runner = sparse_runner(saved("llama"), path, block_size)
    found = sparse_logits(runner, TOKENS, tables(runner, len(TOKENS))[0], FIRST)
    from_rule = errors(found, sparse_oracle(saved("llama"), block_size))
    assert from_rule.max() < 1e-4 if path is None else from_rule.median() < 0.03  # rounding may tip a choice
    assert errors(found, oracle(saved("llama"), TOKENS)[FIRST:]).median() > 0.2


@pytest.mark.parametrize("path", NATIVE)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_chunks_threads_and_an_overflow_change_no_bit(saved, path, tier):
    runner = sparse_runner(saved("llama"), path)
    expected = sparse_logits(runner, TOKENS, tables(runner, len(TOKENS))[0], FIRST)
    runner, table = with_overflow(sparse_runner(saved("llama"), path, threads=2), tier, 3, 18)
    assert torch.equal(sparse_logits(runner, TOKENS, table, FIRST, chunk=23), expected)


@pytest.mark.parametrize("path", NATIVE[:1])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_backends_agree_on_every_family(saved, path, family):
    try:
        runners = [with_overflow(sparse_runner(saved(family), each), "disk", 3, 18) for each in (path, None)]
    except StartError as error:
        assert "has a window" in str(error)
        return
    found, expected = (sparse_logits(runner, TOKENS, table, FIRST, chunk=7) for runner, table in runners)
    assert errors(found, expected).quantile(0.25) < 0.05


@pytest.mark.parametrize("path", BACKENDS[:2])
def test_a_prompt_is_exact_and_shares_the_disk_cache(saved, path):
    sparse, exact = sparse_runner(saved("llama"), path), load(saved("llama"), path)
    assert sparse.info.fingerprint == exact.info.fingerprint
    assert torch.equal(logits(sparse, TOKENS), logits(exact, TOKENS))


def test_too_few_blocks_are_refused(saved):
    with pytest.raises(StartError, match="raise it to 64"):
        load(saved("llama"), None, kv={"sparse_tokens": 48})


@pytest.mark.parametrize("other", [{"window": 64}, {"dtype": "int8"}])
def test_options_that_it_cannot_join_are_refused(other):
    with pytest.raises(ConfigError, match="remove either"):
        Config.parse({"model": "m", "kv": {"sparse_tokens": 128} | other})
