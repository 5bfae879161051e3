import random

from msgspec import msgpack
from msgspec.structs import replace

from kvbaton.cluster import shared_fields
from kvbaton.cluster.shared_fields import FieldReceiver, FieldSender
from kvbaton.engine.request import Request, Sampling


def carried(requests):
    """What arrives, and the bytes that it took."""
    sender, receiver = FieldSender(), FieldReceiver()
    frames = [msgpack.encode(sender.pack(request)) for request in requests]
    return [receiver.unpack(msgpack.decode(frame, type=Request)) for frame in frames], sum(map(len, frames))


def test_choices_cross_two_connections_with_one_copy_of_each_large_field():
    sampling = Sampling(
        grammar="g" * 100_000,
        logit_bias=tuple((token_id, 1.0) for token_id in range(5000)),
        allowed_ids=tuple(range(5000)),
        bad_words=tuple((token_id, 1) for token_id in range(500)),
    )
    first = Request(tuple(range(5000)), 1, sampling, forks=True)
    choices = [replace(first, sampling=replace(sampling, seed=seed)) for seed in range(128)]
    at_head, _ = carried(choices)
    at_worker, num_bytes = carried(at_head)
    assert at_worker == choices and num_bytes < 1.2 * len(msgpack.encode(first))
    assert len({id(each.sampling.grammar) for each in at_worker}) == len({id(each.prompt) for each in at_worker}) == 1


def test_both_ends_forget_alike(monkeypatch):
    monkeypatch.setattr(shared_fields, "_KEPT_BYTES", 20_000)
    generator = random.Random(0)
    grammars = [str(number) * generator.randrange(500, 5000) for number in range(30)]
    requests = [Request((1,), 1, Sampling(grammar=generator.choice(grammars))) for _ in range(1000)]
    assert carried(requests)[0] == requests
