import pytest
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.engine.request import Sampling
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.step import SampleRequest

EOS, OTHER_EOS = 256, 257
VOCAB = 1300  # more than the tokenizer has, as in Qwen


def byte_tokenizer():
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    return tokenizer


TOKENIZER = byte_tokenizer()


def new_sampler(rows_on_card=None):
    return Sampler(TOKENIZER.to_str(), VOCAB, frozenset({EOS, OTHER_EOS}), rows_on_card)


def random_logits(num_rows, seed=0):
    return torch.randn(num_rows, VOCAB, generator=torch.Generator().manual_seed(seed)) * 3


def untimed(sampled):
    return [replace(result, own_ms=0.0) for result in sampled.results()]


def sample_request(position=0, history=(), **fields):
    return SampleRequest(Sampling(**fields), position, tuple(history))


@pytest.fixture(params=["host", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if request.param != "interpreted":
        yield request.param
        return
    pytest.importorskip("triton")
    from kvbaton.engine.sampling import kernels
    from tests.gpu.standins import Machine

    monkeypatch.setattr(kernels, "_PICK_TILE", 1024)  # so that a row has more than one
    with Machine(monkeypatch).interpreting():
        yield request.param


@pytest.fixture
def many(device):
    """How many of that many cases to try. The interpreter is slow."""
    return lambda count: count // 5 if device == "interpreted" else count


@pytest.fixture
def sample(device):
    """Samples from a copy of the logits, with one sampler for the whole test."""
    sampler = new_sampler(None if device == "host" else 2000)

    def run(logits, requests):
        rows = logits.expand(len(requests), -1).clone(memory_format=torch.contiguous_format)
        sampled = sampler.sample(rows.cuda() if device == "cuda" else rows, list(enumerate(requests)))
        results = untimed(sampled)
        for token_id, result in zip(sampled.token_ids.tolist(), results, strict=True):
            assert 0 <= token_id < VOCAB
            assert result.error or result.token_id == token_id
        return results

    return run
