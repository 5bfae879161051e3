from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvbaton.engine.errors import StartError
from kvbaton.transfer.links.group import join_group, open_rendezvous

from .conftest import need_gpus
from .standins import Stream

HOST = "127.0.0.1"


def part(rank, dtype):
    """Random, so that the order of a sum shows in its bits."""
    return torch.randn(2, 8, 576, generator=torch.Generator().manual_seed(rank)).to(dtype)


class Rank:
    def open_rendezvous(self, size):
        return open_rendezvous(HOST, size)

    def join(self, address, rank, size, device, timeout_s=20.0):
        self.group, self.device = join_group(address, rank, size, HOST, device, timeout_s), device
        return self.group.rank, self.group.size

    @torch.inference_mode()
    def check(self):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            parts = [part(rank, dtype).mT for rank in range(self.group.size)]
            ours = parts[self.group.rank].to(self.device, copy=True)  # not contiguous
            assert torch.equal(self.group.all_gather(ours).cpu(), torch.cat(parts, dim=-1))
            self.group.all_reduce(ours)
            assert torch.equal(ours.cpu(), sum(parts))
        return torch.distributed.is_initialized()

    def sum_rows(self, num_rows):
        rows = part(self.group.rank, torch.float32)[0, :num_rows]
        self.group.all_reduce(rows)
        return rows.tolist()

    def replay_a_graph(self):
        tensor, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.group.all_reduce(tensor)
            gathered = self.group.all_gather(tensor)
        graph.replay(), graph.replay()
        return gathered.tolist()

    def error(self):
        with pytest.raises(RuntimeError) as raised:
            self.group.all_reduce(torch.ones(4))
        return str(raised.value)


def together(ranks, call):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(call, range(len(ranks)), ranks))


def joined(ranks, device, timeout_s=20.0):
    size = len(ranks)
    address = ranks[0].open_rendezvous(size)
    assert together(ranks, lambda i, r: r.join(address, i, size, device, timeout_s)) == [(i, size) for i in range(size)]
    return ranks


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_over_gloo(spawn, size):
    ranks = joined([spawn(None, Rank) for _ in range(size)], "cpu")
    assert together(ranks, lambda _, rank: rank.check()) == [False] * size
    assert all(rank.listeners() == {HOST} for rank in ranks)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_rows_sum_is_in_rank_order_whatever_its_batch(size):
    ranks = joined([Rank() for _ in range(size)], "cpu")
    expected = sum(part(rank, torch.float32)[0] for rank in range(size)).tolist()
    for num_rows in (8, 1, 0):
        sums = together(ranks, lambda _, rank, num_rows=num_rows: rank.sum_rows(num_rows))
        assert sums == [expected[:num_rows]] * size


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_collectives_over_nccl(spawn, size):
    need_gpus(size, nccl=True)
    ranks = joined([spawn(gpu, Rank) for gpu in range(size)], "cuda", 60.0)
    assert together(ranks, lambda _, rank: rank.check()) == [False] * size
    assert together(ranks, lambda _, rank: rank.replay_a_graph()) == [[size**2] * 8 * size] * size


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_collectives_over_the_stand_in_are_only_queued_on_the_current_stream(machine, monkeypatch, size, dtype):
    new_empty = torch.Tensor.new_empty  # a stream outlives what a CPU tensor would, as CUDA's allocator knows
    kept = machine.allocations
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args: kept.append(new_empty(*args)) or kept[-1])
    ranks = joined([Rank() for _ in range(size)], "cuda")
    assert all(communicator.connected == {"allReduce", "allGather"} for communicator in machine.nccl.communicators)
    parts = [part(rank, dtype).flatten() for rank in range(size)]
    streams, sums, gathered = [Stream(machine) for _ in ranks], [each.clone() for each in parts], []
    for rank, stream, ours, total in zip(ranks, streams, parts, sums, strict=True):  # one thread, so none may wait
        with machine.stream(stream):
            gathered.append(rank.group.all_gather(ours))
            rank.group.all_reduce(total)
    for stream in streams:
        stream.synchronize()
    assert all(torch.equal(each, torch.cat(parts)) for each in gathered)
    assert all(torch.equal(each, sum(parts)) for each in sums)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_is_an_error(rank):
    with pytest.raises(StartError, match=f"rank {rank} of 2 could not join"):
        join_group(open_rendezvous(HOST, 2), rank, 2, HOST, "cpu", 0.2)


@pytest.mark.parametrize(("fault", "timeout_s"), [("kill", 600.0), ("freeze", 1.5)])
def test_a_dead_or_frozen_rank_fails_the_collective(spawn, fault, timeout_s):
    ranks = [spawn(None, Rank) for _ in range(2)]
    ranks[1].listeners(), ranks[1].open_rendezvous(2)  # wait until it is up
    survivor, victim = joined(ranks, "cpu", timeout_s)
    getattr(victim, fault)()
    assert ("Timed out" in survivor.error()) == (fault == "freeze")
