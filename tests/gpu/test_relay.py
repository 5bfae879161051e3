"""The stages of one worker on the GPU's backend, each with its own graphs."""

import socket
from contextlib import closing

import pytest

from kvbaton.engine.request import Sampling
from kvbaton.engine.step import Row, SampleRequest, StepPlan
from kvbaton.transfer.io.connection import Connection
from kvbaton.transfer.links.relay import StageRelay
from tests.engine.harness import oracle, prompt

from .harness import load


def test_two_stages_replay_graphs_and_match_the_oracle(machine, llama, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = [
            Connection(end, trusted=True)
            for end in (socket.create_connection(server.getsockname()), server.accept()[0])
        ]
    monkeypatch.setattr(StageRelay, "least", lambda self, value: value)  # the interpreter takes one thread at a time
    relays = StageRelay(0, 2, None, ends[0], None), StageRelay(1, 2, ends[1], None, None)
    token_ids = prompt(4)
    with closing(relays[0]), closing(relays[1]):
        runners = [load(llama, dtype="float32", max_batch=1, relay=relay) for relay in relays]
        for start, end in ((0, 3), (3, 4)):
            before = machine.num_replays
            for runner in runners:
                runner.launch(
                    StepPlan((Row(0, start, token_ids[start:end], (1,), SampleRequest(Sampling(num_logprobs=0), 0)),))
                )
                (result,) = runner.collect()
    best = oracle(llama, token_ids)[-1].log_softmax(dim=0).max(dim=0)
    assert (result.token_id, machine.num_replays - before) == (best.indices, 2)
    assert result.logprobs.chosen == pytest.approx(best.values.item(), abs=1e-3)
