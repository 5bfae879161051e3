"""Sampling on the card, held to the host's, and with two steps in flight. tests/engine/sampling runs on both too."""

import random

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace

from kvbaton.cluster import messages
from kvbaton.cluster.worker.worker import Worker
from kvbaton.engine.backends.cuda import device
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.sampling import kernels
from kvbaton.engine.scheduling.sequence import Priority
from kvbaton.engine.step import SampleRequest
from tests.engine import harness as on_cpu
from tests.engine.sampling.conftest import VOCAB, new_sampler, random_logits, sample_request
from tests.simulation.fakes import cost_fit

from .harness import load
from .standins import Watch

TIES = (random_logits(1) / 2).round()
HARD_ROWS = {
    "ties": TIES,
    "all equal": torch.zeros(1, VOCAB),
    "zeros of both signs": torch.where(TIES.abs() > 1, TIES, TIES * 0),
    "all negative": random_logits(1) - 1000,
    "every size of float": -(2.0 ** torch.linspace(-140, 120, VOCAB))[None],
    "fewer than k allowed": random_logits(1).masked_fill(torch.arange(VOCAB) % 300 > 0, -torch.inf),
}


def picks(sampler, logits, requests, on="cpu"):
    sampled = sampler.sample(logits.to(on, copy=True), requests)
    return [result.token_id for result in sampled.results()]


@pytest.mark.parametrize("name", HARD_ROWS)
def test_thresholds_keep_what_the_hosts_sort_keeps(gpu, monkeypatch, name):
    monkeypatch.setattr(kernels, "_PICK_TILE", 512)
    filters = [{"top_k": 40}, {"top_k": 900}, {"top_p": 0.31}, {"top_p": 0.97}, {"top_k": 200, "top_p": 0.83}]
    requests = [(seed, sample_request(seed=seed, temperature=3, **fields)) for seed, fields in enumerate(filters)]
    logits = HARD_ROWS[name].expand(len(requests), -1).contiguous()
    assert picks(new_sampler(5), logits, requests, device.DEVICE) == picks(new_sampler(), logits, requests)


def test_nothing_is_sorted_or_read_and_a_mask_travels_as_bits(machine):
    sampler, logits = new_sampler(2), random_logits(2)
    busy = sample_request(1, [3, 4], temperature=1, top_k=5, top_p=0.9, repetition_penalty=2, num_logprobs=2)
    with Watch(machine) as watch:
        sampler.sample(logits, [(0, sample_request(allowed_ids=(4, 9))), (1, busy)])
    assert not {"sort", "cumsum", "read"} & set(watch.log)
    assert watch.uploaded_bytes < VOCAB / 8 + 256


def test_counts_on_the_card_follow_the_history_through_lost_seats(gpu):
    rng, on_card, on_host = random.Random(0), new_sampler(3), new_sampler()
    logits = random_logits(1).expand(3, -1).contiguous()  # the same at every step, so only penalties vary the tokens
    likely = logits[0].topk(3).indices.tolist()
    penalties = [{"repetition_penalty": 2.0}, {"presence_penalty": 5.0}, {"frequency_penalty": 0.4}, {}]
    histories = [[likely[index % 3]] for index in range(len(penalties))]
    for _ in range(20):
        requests = []
        for index in rng.sample(range(len(penalties)), 3):
            position = len(histories[index]) - 1
            sampling = Sampling(**penalties[index])
            requests.append((index, SampleRequest(sampling, position, histories[index], continues=position > 0)))
        expected = picks(on_host, logits, requests)
        assert picks(on_card, logits, requests, device.DEVICE) == expected
        for (index, _), token_id in zip(requests, expected, strict=True):
            histories[index].append(token_id)
    assert [len(set(history)) > 2 for history in histories] == [True, True, True, False]


def generate(runner, samplings):
    """Each request's output, as a worker's driver would get it, and how many steps were planned while one ran."""
    worker = Worker(0, runner.info, b"", cost_fit())
    for number, sampling in enumerate(samplings):
        request = Request(on_cpu.prompt(2, seed=number), max_tokens=5, sampling=sampling)
        worker.handle(messages.Prefill(number, request, Priority(False), hands_off=False))
    outputs, num_ahead = [[] for _ in samplings], 0
    while not worker.idle:
        while plan := worker.plan():
            runner.launch(plan)
            num_ahead += any(row.carried_from is not None for row in plan.rows)
        worker.absorb(runner.collect(), 1.0)
        for event in worker.report().events:
            if isinstance(event, messages.Produced):
                outputs[event.sequence_id].append(event.update.token_id)
            if isinstance(event, messages.Decoded):
                for sequence_id, token_id in zip(event.sequence_ids, event.token_ids, strict=True):
                    outputs[sequence_id].append(token_id)
    return outputs, num_ahead


def test_a_penalty_a_grammar_and_a_bad_word_give_the_same_tokens_with_two_steps_in_flight(gpu, llama):
    settings = {"dtype": "float32", "max_batch": 3, "chunk_tokens": 6, "kv": {"block_size": 4}}
    on_host = on_cpu.load(llama, None, **settings)
    plain = Sampling(seed=1, temperature=0.1, top_p=0.9, logit_bias=((7, 30.0), (8, 29.0), (9, 28.0)))
    (*_, unbanned), _ = generate(on_host, [plain] * 3)
    samplings = [
        replace(plain, frequency_penalty=2.0, repetition_penalty=1.3),
        Sampling(seed=2, temperature=1.0, grammar=LLMatcher.grammar_from_regex("([a-m][0-9])+")),
        replace(plain, bad_words=(tuple(unbanned[2:4]),)),
    ]
    expected, _ = generate(on_host, samplings)
    assert all(None not in output for output in expected) and expected[2] != unbanned
    found, num_ahead = generate(load(llama, **settings), samplings)
    assert found == expected
    assert num_ahead == 3, "every step that decodes but the first"
