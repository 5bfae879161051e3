import math
import random

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from kvbaton.engine.sampling import picking
from kvbaton.engine.sampling.sampler import MIN_LOGPROB, score

from .conftest import EOS, VOCAB, new_sampler, random_logits, sample_request, untimed


def tokens(results):
    return [result.token_id for result in results]


def logits_of(values, rest=-50.0):
    logits = torch.full((1, VOCAB), rest)
    for token_id, value in values.items():
        logits[0, token_id] = value
    return logits


def random_request(rng):
    position = rng.randrange(6)
    return sample_request(
        position,
        [rng.randrange(VOCAB) for _ in range(position + 4)],
        seed=rng.getrandbits(64),
        temperature=rng.choice([0, 0.6, 1, 1.9]),
        top_k=rng.choice([None, 3, 700]),
        top_p=rng.choice([1, 0.3, 0.95]),
        min_p=rng.choice([0, 0.05]),
        repetition_penalty=rng.choice([1, 1.3]),
        frequency_penalty=rng.choice([0, 0.7]),
        num_logprobs=rng.choice([None, 0, 2, 20]),
    )


@pytest.mark.parametrize("fields", [{}, {"temperature": 1e-30}, {"temperature": 5, "top_k": 1}])
def test_greedy_takes_the_first_of_the_largest(sample, fields):
    assert (
        tokens(sample(logits_of({900: 2, 7: 2, 3: 1}), [sample_request(seed=s, **fields) for s in range(9)])) == [7] * 9
    )


def test_samples_are_the_quantiles_of_transformers_distribution(sample, many):
    rng = random.Random(0)
    requests = [request for request in (random_request(rng) for _ in range(many(300))) if request.sampling.temperature]
    logits = random_logits(len(requests))
    for row, request, result in zip(logits, requests, sample(logits, requests), strict=True):
        s, history = request.sampling, torch.tensor([request.history])
        row = hf.RepetitionPenaltyLogitsProcessor(float(s.repetition_penalty))(history, row[None].double())
        row -= s.frequency_penalty * torch.bincount(history[0, 4:], minlength=VOCAB)
        warpers = [hf.TopKLogitsWarper(s.top_k or VOCAB), hf.TopPLogitsWarper(s.top_p), hf.MinPLogitsWarper(s.min_p)]
        probabilities = hf.LogitsProcessorList(warpers)(history, row / s.temperature).softmax(1)[0]
        assert result.token_id == int((probabilities.cumsum(0) > picking.uniforms([request]).item()).nonzero()[0])


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_frequencies_follow_the_probabilities(sample, device, varied):
    if device == "interpreted":
        pytest.skip("too slow, and its picks are the host's quantiles")
    wanted = {5: 0.5, 600: 0.3, VOCAB - 1: 0.2}
    logits = logits_of({token_id: math.log(p) for token_id, p in wanted.items()})
    sampled = tokens(sample(logits, [sample_request(temperature=1, **{varied: i}) for i in range(2000)]))
    assert {token_id: sampled.count(token_id) / 2000 for token_id in set(sampled)} == pytest.approx(wanted, abs=0.035)


def test_a_row_is_bit_identical_alone_and_in_any_batch_on_any_threads():
    rng = random.Random(1)
    requests = [(i, random_request(rng)) for i in range(64)]
    logits = random_logits(64).bfloat16().float()  # with plenty of ties
    alone = [untimed(new_sampler().sample(logits[i : i + 1].clone(), [requests[i]]))[0] for i in range(64)]
    before = torch.get_num_threads()
    try:
        for num_threads in (1, 2, 5):
            torch.set_num_threads(num_threads)
            rows = rng.sample(range(64), 50)
            assert untimed(new_sampler().sample(logits[rows], [requests[i] for i in rows])) == [alone[i] for i in rows]
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("uniform", "expected"), [(0.0, 520), (1 - 2**-53, 1100)])
def test_the_ends_of_the_range_never_pick_an_impossible_token(sample, monkeypatch, uniform, expected):
    monkeypatch.setattr(picking, "uniforms", lambda requests: np.full(len(requests), uniform))
    assert tokens(sample(logits_of({520: 0.1, 700: 1, 1100: 0.3}, -math.inf), [sample_request(temperature=1)])) == [
        expected
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": 2e-5}, {1}),
        ({"temperature": 1e300, "top_k": 2}, {1, 2}),
        ({"temperature": 1, "top_k": 10**30}, {1, 2, 3}),
        ({"temperature": 1, "top_p": 0.0}, {1}),
        ({"temperature": 1, "min_p": 1.0}, {1}),
        ({"repetition_penalty": 1e-300, "history": [2]}, {2}),
        ({"repetition_penalty": 1e300, "history": [1, 4]}, {2}),
    ],
)
def test_edge_values(sample, fields, expected):
    logits = logits_of({1: 3, 2: 2.5, 3: 2}, -3e38)
    assert set(tokens(sample(logits, [sample_request(seed=2**64 - 1 - i, **fields) for i in range(24)]))) == expected


def test_only_the_repetition_penalty_counts_the_prompt(sample):
    requests = [
        sample_request(0, [1, 1], presence_penalty=2, frequency_penalty=2),
        sample_request(0, [1, 1], repetition_penalty=2),
        sample_request(2, [9, 1, 1], presence_penalty=0.6),
        sample_request(2, [9, 1, 1], frequency_penalty=0.6),
        sample_request(1, [2, 1], presence_penalty=1.1),
    ]
    assert tokens(sample(logits_of({1: 3, 2: 2}), requests)) == [1, 2, 1, 2, 2]


def test_bias_and_min_tokens(sample):
    stops = {"stop_ids": frozenset({EOS, 10**9}), "min_tokens": 2}
    requests = [sample_request(logit_bias=((8, 100.0),)), sample_request(1, **stops), sample_request(2, **stops)]
    assert tokens(sample(logits_of({EOS: 3, 2: 2}), requests)) == [8, 2, EOS]


def test_allowed_ids_win_over_a_bias_and_over_min_tokens(sample):
    only_stop = {"allowed_ids": (EOS,), "stop_ids": frozenset({EOS}), "min_tokens": 2}
    requests = [sample_request(allowed_ids=(4, 9, VOCAB), logit_bias=((8, 100.0),)), sample_request(**only_stop)]
    assert tokens(sample(logits_of({2: 3, 9: 2, 4: 1}), requests)) == [9, EOS]


def test_a_bad_word_s_last_token_is_ruled_out_once_the_output_has_the_rest(sample):
    def after(output):
        return sample_request(len(output), [5, 6, *output], bad_words=((2,), (5, 6, 9)))

    requests = [after([]), after([6]), after([5, 6]), after([7, 5, 6]), after([5, 6, 7])]
    assert tokens(sample(logits_of({2: 3, 9: 2, 4: 1}), requests)) == [9, 9, 4, 4, 9]
    [result] = sample(random_logits(1), [sample_request(allowed_ids=(2,), bad_words=((2,),))])
    assert "`bad_words`" in result.error


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "top_p": 0.9, "top_k": 9, "num_logprobs": 2}])
def test_a_bad_row_fails_alone(sample, fields):
    logits = random_logits(7)
    requests = [sample_request(**fields)] * 7
    good = sample(logits, requests)
    logits[1, 40], logits[2], logits[3, 0] = math.nan, -math.inf, math.inf
    requests[4] = sample_request(stop_ids=frozenset(range(VOCAB)), min_tokens=1, **fields)
    requests[5] = sample_request(logit_bias=((VOCAB, 1.0),), **fields)
    results = sample(logits, requests)
    assert (results[0], results[6]) == (good[0], good[6])
    assert all(result.error and result.token_id is None for result in results[1:6])
    assert "logit_bias" in results[5].error


def test_logprobs_are_raw_and_finite(sample):
    logits = logits_of({4: 2, 9: 1, 2: 0}, -math.inf)
    edited = sample_request(temperature=0.3, top_k=1, logit_bias=((9, 50.0),), num_logprobs=5)
    first, second, third = sample(logits, [edited, sample_request(), sample_request(num_logprobs=0)])
    expected = logits.log_softmax(1)[0, [4, 9, 2]].tolist()
    assert (first.token_id, first.logprobs.chosen) == (9, pytest.approx(expected[1]))
    assert [token_id for token_id, _ in first.logprobs.top[:3]] == [4, 9, 2]
    assert [value for _, value in first.logprobs.top] == pytest.approx([*expected, MIN_LOGPROB, MIN_LOGPROB])
    assert second.logprobs is None
    assert third.logprobs.top == ()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_score(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    logits = random_logits(3)
    logits[2, 5] = math.nan
    scores = score(logits.to(device), [7, 1200, 3], 4)
    for row, token_id in enumerate([7, 1200]):
        expected = logits[row].log_softmax(0)
        assert scores[row].chosen == pytest.approx(float(expected[token_id]), abs=1e-5)
        assert [token_id for token_id, _ in scores[row].top] == expected.topk(4).indices.tolist()
        assert scores[row].rank == 1 + expected.argsort(descending=True).tolist().index(token_id)
    assert np.isfinite([scores[2].chosen, *(value for _, value in scores[2].top)]).all()
    assert len(score(logits[:1].to(device), [0], 10**6)[0].top) == VOCAB
    assert score(logits[:0].to(device), [], 3) == []
