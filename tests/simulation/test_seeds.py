"""Random clusters, traffic and faults. `World` checks every token, block and ending along the way."""

import pytest
from msgspec.structs import replace

from kvbaton.cluster.router.attempts import Attempts
from kvbaton.cluster.worker import worker
from kvbaton.cluster.worker.turns import Turns
from kvbaton.engine.kv import window
from kvbaton.engine.kv.keys import KeyChain, KeyChains
from kvbaton.engine.scheduling import block_manager
from kvbaton.engine.scheduling.block_manager import BlockManager
from kvbaton.engine.scheduling.sequence import Sequence
from kvbaton.engine.step import SparseRow
from kvbaton.transfer.fetch.copies import CopyTable
from kvbaton.transfer.fetch.fetcher import Fetcher
from kvbaton.transfer.fetch.prefetcher import Prefetcher

from .scenario import (
    FIRST_SEED_WITH_ADAPTERS,
    FIRST_SEED_WITH_GPUS,
    FIRST_SEED_WITH_GROUPS,
    FIRST_SEED_WITH_LONG_CONTEXTS,
    FIRST_SEED_WITH_NEIGHBOURS,
    FIRST_SEED_WITH_POOLS,
    FIRST_SEED_WITH_PRIORITIES,
    FIRST_SEED_WITH_REPLICAS,
    FIRST_SEED_WITH_STATES,
    run,
)


@pytest.mark.parametrize(
    "seed",
    [
        *range(FIRST_SEED_WITH_PRIORITIES + 50),
        *range(FIRST_SEED_WITH_NEIGHBOURS, FIRST_SEED_WITH_NEIGHBOURS + 50),
        *range(FIRST_SEED_WITH_GROUPS, FIRST_SEED_WITH_GROUPS + 80),
        *range(FIRST_SEED_WITH_STATES, FIRST_SEED_WITH_STATES + 80),
        *range(FIRST_SEED_WITH_ADAPTERS, FIRST_SEED_WITH_ADAPTERS + 50),
        *range(FIRST_SEED_WITH_GPUS, FIRST_SEED_WITH_GPUS + 60),
        *range(FIRST_SEED_WITH_POOLS, FIRST_SEED_WITH_POOLS + 80),
        *range(FIRST_SEED_WITH_REPLICAS, FIRST_SEED_WITH_REPLICAS + 80),
        *range(FIRST_SEED_WITH_LONG_CONTEXTS, FIRST_SEED_WITH_LONG_CONTEXTS + 100),
    ],
)
def test_seed(seed):
    assert run(seed).router.idle


def test_a_seed_replays_exactly():
    assert run(7).history == run(7).history != []


def early_free(monkeypatch):
    """A finished fetch lets go of its blocks while the link may still be copying."""
    close = CopyTable._close_if_over

    def close_regardless(self, copy_id):
        copy = self._copies[copy_id]
        if copy.in_transfer and copy.num_copied is not None:
            self._pool.release(copy.blocks)
            copy.blocks = []
        close(self, copy_id)

    monkeypatch.setattr(CopyTable, "_close_if_over", close_regardless)


def skipped_pin(monkeypatch):
    """The source names its blocks without holding them."""
    pin = Fetcher._pin

    def pin_nothing(self, command):
        pin(self, command)
        copy = self._copies._copies[command.fetch_id]
        self._pool.release(copy.blocks)
        copy.blocks = []

    monkeypatch.setattr(Fetcher, "_pin", pin_nothing)


def repeated_token(monkeypatch):
    """A replay forgets the last token that was delivered."""
    end = Attempts.end

    def forgetful(self, state):
        end(self, state)
        if state.has_output and len(state.tokens) % 4 > 1:
            state.tokens.pop()

    monkeypatch.setattr(Attempts, "end", forgetful)


def leaked_table(monkeypatch):
    """A sequence's table is dropped without its blocks being released."""
    monkeypatch.setattr(BlockManager, "release", lambda self, sequence: self._tables.pop(sequence, None))


def failure_of(seed):
    try:
        run(seed)
    except AssertionError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (early_free, "wrote to a block in transfer"),
        (skipped_pin, "wrote to a block in transfer"),
        (repeated_token, "wrong tokens"),
        (leaked_table, "holders differ"),
    ],
)
def test_a_planted_bug_is_caught_by_its_own_symptom(plant, symptom, monkeypatch):
    plant(monkeypatch)
    assert any(symptom in failure_of(seed) for seed in range(1000))


def test_groups_that_share_a_key_are_caught(monkeypatch):
    for module in (block_manager, window):
        monkeypatch.setattr(module, "group_key", lambda key, group: key)
    seeds = range(FIRST_SEED_WITH_GROUPS, FIRST_SEED_WITH_GROUPS + 80)
    assert any("a sliding layer read the wrong slot" in failure_of(seed) for seed in seeds)


def test_a_snapshot_that_is_copied_twice_is_caught(monkeypatch):
    monkeypatch.setattr(BlockManager, "pending_copies", lambda self, sequence: self._tables[sequence].pending_copies)
    seeds = range(FIRST_SEED_WITH_STATES, FIRST_SEED_WITH_STATES + 80)
    assert any("a state is of another prefix" in failure_of(seed) for seed in seeds)


def test_keys_that_leave_out_the_adapter_are_caught(monkeypatch):
    of = KeyChains.of
    monkeypatch.setattr(KeyChains, "of", lambda self, request: of(self, replace(request, adapter=None)))
    seeds = range(FIRST_SEED_WITH_ADAPTERS, FIRST_SEED_WITH_ADAPTERS + 50)
    assert any("wrong tokens" in failure_of(seed) for seed in seeds)


def test_a_step_during_a_transfer_is_caught(monkeypatch):
    monkeypatch.setattr(Turns, "may_step", True)
    seeds = range(FIRST_SEED_WITH_GPUS, FIRST_SEED_WITH_GPUS + 60)
    assert any("a step ran during a transfer" in failure_of(seed) for seed in seeds)


def test_a_replica_that_is_cached_though_its_copy_failed_is_caught(monkeypatch):
    land = Prefetcher._land
    monkeypatch.setattr(Prefetcher, "_land", lambda self, source, fetch, _: land(self, source, fetch, len(fetch.keys)))
    assert any(failure_of(seed) for seed in range(FIRST_SEED_WITH_REPLICAS, FIRST_SEED_WITH_REPLICAS + 500))


@pytest.mark.parametrize(
    ("owner", "name", "planted", "symptom"),
    [
        (KeyChain, "mark_lossy", lambda self, position, _: setattr(self, "lossy_from", position), "wrong tokens"),
        (Sequence, "_sparse_row", lambda self, first, end: SparseRow(first, end // 8), "sketch is stale"),
    ],
    ids=["lossy blocks under exact keys", "sketches that are skipped"],
)
def test_a_bug_in_sparse_attention_is_caught(monkeypatch, owner, name, planted, symptom):
    monkeypatch.setattr(owner, name, planted)
    seeds = range(FIRST_SEED_WITH_LONG_CONTEXTS, FIRST_SEED_WITH_LONG_CONTEXTS + 200)
    assert any(symptom in failure_of(seed) for seed in seeds)


def test_the_seeds_take_every_way_between_statuses(monkeypatch):
    taken = set()
    set_status = worker.Worker._set_status

    def recording(self, sequence, status):
        taken.add((sequence.status, status))
        set_status(self, sequence, status)

    monkeypatch.setattr(worker.Worker, "_set_status", recording)
    allowed = {(status, following) for status, ways in worker._NEXT_STATUSES.items() for following in ways}
    for seed in range(200):
        run(seed)
        if taken == allowed:
            break
    assert taken == allowed
