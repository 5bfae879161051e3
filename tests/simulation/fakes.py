"""A model and a link that need no tensors, yet make any wrong, stale or early read change the output.

Each slot of the fake pool holds a fingerprint of the prefix that wrote it, and the next token is a hash of all that is
read through the block table. A slot that has only some layers, or a residual, also says how many layers wrote it.
A later group of layers holds a fingerprint of the first group's slot, which every token checks across its window.
A recurrent state holds a fingerprint of the last slot that it has taken in.
A sparse token's fingerprint differs from an exact one's, and a block's sketch is a copy of what it held.
"""

import math
from collections import OrderedDict, deque
from typing import NamedTuple

from kvbaton.decode.speculation.policy import verify, with_drafts
from kvbaton.engine.request import Logprobs, Request
from kvbaton.engine.scheduling.cost import CostFit
from kvbaton.engine.step import Row, RowResult, StepPlan
from kvbaton.transfer.fetch.link import LinkKind, link_between
from kvbaton.transfer.fetch.tier import LoadBlocks, Tier, TierResult, TouchBlocks

VOCAB_SIZE = 50
GARBAGE = -1


class Partial(NamedTuple):
    fingerprint: int
    num_layers: int


class Residual(NamedTuple):
    fingerprint: int
    num_layers: int
    is_residual: bool = True


def fingerprint(previous, token):
    return hash((previous, token))  # of ints only, so the same in every process


def origin(adapter):
    """What comes before a sequence's first slot. An adapter's digest is a number here."""
    return int(adapter or 0)


def seen(length, info):
    """The positions that the last of `length` tokens attends to."""
    if info is None or info.window is None:
        return range(length)
    return [p for p in range(length) if p < info.sink_tokens or p >= length - info.window]


def draw(slots, seed, position):
    return hash((*slots, seed, position)) % VOCAB_SIZE


def reference(request, info=None):
    """The right output, computed with no pool."""
    slots, output = [], []
    for token in request.prompt:
        slots.append(fingerprint(slots[-1] if slots else origin(request.adapter), token))
    while len(output) < request.max_tokens and not (output and output[-1] in request.sampling.stop_ids):
        output.append(draw([slots[p] for p in seen(len(slots), info)], request.sampling.seed, len(output)))
        is_sparse = info is not None and len(slots) >= (info.sparse_tokens or math.inf)
        slots.append(fingerprint(slots[-1], ~output[-1] if is_sparse else output[-1]))
    return output


def step_ms(plan):
    rows_ms = sum(0.5 + (len(row.token_ids) + row.max_draft_tokens) * (1 + row.start / 200) for row in plan.rows)
    return (5 + rows_ms) * plan.layer_share


def cost_fit():
    shapes = [(1, 0, 1), (1, 0, 64), (8, 0, 1), (1, 500, 1), (1, 500, 16)]
    plans = [StepPlan((Row(0, start, (0,) * count, ()),) * rows) for rows, start, count in shapes]
    return CostFit((plan, step_ms(plan)) for plan in plans)


class FakeModel:
    def __init__(self, info):
        self.info = info
        num_blocks = info.num_blocks + (info.overflow.num_blocks if info.overflow else 0)
        self.memory = [[GARBAGE] * info.block_size for _ in range(num_blocks)]
        self._sketches = {}
        self.num_tokens_run = 0  # through every layer
        self.num_staged_tokens = 0
        self.num_misdrafted = 10  # drafts of the tokens below this are wrong
        self._last = []

    def written_blocks(self, plan):
        size = self.info.block_size
        ranges = ((row, range(row.start, row.start + len(row.token_ids) + row.max_draft_tokens)) for row in plan.rows)
        written = [
            block
            for row, positions in ranges
            for group in range(self.info.num_groups)
            for block in {self._table(row, group)[p // size] for p in positions}
        ]
        written += [block for row in plan.rows for block in row.blocks[: self.info.num_state_blocks]]
        return written + [block for row in plan.rows if row.stage for block in row.stage.residual_blocks]

    def _table(self, row, group):
        return row.blocks[self.info.num_state_blocks + group :: self.info.num_groups]

    def _check_places(self, row):
        first_index = self.info.overflow.first_index if self.info.overflow else len(row.blocks)
        outside = [block for block in row.blocks if block >= self.info.num_blocks]
        assert outside == list(self._table(row, 0)[first_index:]), "a block is in the wrong memory"

    def _run_sparse(self, row, length):
        full = self._table(row, 0)[: (length - 1) // self.info.block_size]
        self._sketches |= {block: list(self.memory[block]) for block in full[row.sparse.num_sketched :]}
        assert all(self._sketches.get(block) == self.memory[block] for block in full), "a block's sketch is stale"

    def _run_state(self, row, slots):
        for index, block in enumerate(row.blocks[: self.info.num_state_blocks]):
            if row.start:
                assert self.memory[block][0] == fingerprint(slots[row.start - 1], ~index), (
                    "a state is of another prefix"
                )
            self.memory[block] = [fingerprint(slots[-1], ~index)] * self.info.block_size

    def _run_sliding_groups(self, row, slots):
        size = self.info.block_size
        for group in range(1, self.info.num_groups):
            table = self._table(row, group)
            for position in range(max(0, row.start + 1 - self.info.group_window), len(slots)):
                block, value = self.memory[table[position // size]], fingerprint(slots[position], group)
                if position >= row.start:
                    block[position % size] = value
                assert block[position % size] == value, "a sliding layer read the wrong slot"

    def run(self, plan):
        drafts = [self._propose(row) for row in plan.rows]
        assert 0 < len(plan.rows) + sum(map(len, drafts)) <= self.info.max_batch
        assert sum(len(row.token_ids) for row in plan.rows if len(row.token_ids) > 1) <= self.info.chunk_tokens
        written = self.written_blocks(plan)
        assert len(written) == len(set(written)), "two rows write to one block"
        assert len(plan.rows) == 1 or not any(row.stage for row in plan.rows), "a stage shares its step"
        for source, target in plan.copies:
            self.memory[target] = list(self.memory[source])
        self._last = verify(drafts, [self._run_row(row) for row in with_drafts(plan, drafts).rows], 0.1)
        return self._last

    def _propose(self, row):
        if not row.max_draft_tokens:
            return []
        draw, history = row.sample, row.sample.history
        num_prompt = len(history) - draw.position
        max_tokens = draw.position + row.max_draft_tokens
        right = reference(Request(history[:num_prompt], max_tokens, draw.sampling, adapter=row.adapter), self.info)
        return [token if token >= self.num_misdrafted else token + 1 for token in right[draw.position :]]

    def _run_stage(self, row):
        size, (first, stop, total) = self.info.block_size, row.stage.layers
        assert row.sample is None and not row.score_ids and total == self.info.num_layers
        previous = origin(row.adapter)
        for value in [value for block in row.blocks for value in self.memory[block]][: row.start]:
            assert value != GARBAGE and not isinstance(value, Residual), "read a slot that nothing had written"
            previous, num_layers = value if isinstance(value, Partial) else (value, total)
            assert num_layers >= stop, "a layer is missing"

        num_parts = self.info.num_residual_blocks
        for position, token in enumerate(row.token_ids, start=row.start):
            previous = fingerprint(previous, token)
            index, slot = divmod(position, size)
            kv = self.memory[row.blocks[index]]
            residuals = self.memory[
                row.stage.residual_blocks[(index - row.start // size) * num_parts + slot % num_parts]
            ]
            if first:
                assert kv[slot] == Partial(previous, first), "a layer is missing"
                assert residuals[slot] == Residual(previous, first), "a stage began from the wrong residual"
            if stop < total:
                residuals[slot] = Residual(previous, stop)
            kv[slot] = previous if stop == total else Partial(previous, stop)
        self.num_staged_tokens += len(row.token_ids)
        return RowResult()

    def _run_row(self, row):
        self._check_places(row)
        is_sparse = row.sparse is not None and row.start >= row.sparse.first_position
        if row.stage:
            assert not is_sparse
            return self._run_stage(row)
        size = self.info.block_size
        table = self._table(row, 0)
        slots = [value for block in table for value in self.memory[block]][: row.start]
        assert all(slots[p] != GARBAGE for p in seen(row.start + 1, self.info)[:-1]), (
            "read a slot that nothing had written"
        )
        assert all(isinstance(slots[p], int) for p in seen(row.start + 1, self.info)[:-1]), "a layer is missing"
        assert row.carried_from is None or self.info.num_stages == 1, "a token entered the first stage unsampled"
        tokens = row.token_ids if row.carried_from is None else [self._last[row.carried_from].token_id]
        self.num_tokens_run += len(tokens)
        for position, token in enumerate(tokens, start=row.start):
            slots.append(fingerprint(slots[-1] if slots else origin(row.adapter), ~token if is_sparse else token))
            self.memory[table[position // size]][position % size] = slots[-1]
        if is_sparse:
            self._run_sparse(row, len(slots))
        self._run_sliding_groups(row, slots)
        self._run_state(row, slots)
        scores = tuple(Logprobs(-float(token), ()) for token in row.score_ids)
        if row.sample is None:
            return RowResult(scores=scores)
        slots = [slots[p] for p in seen(len(slots), self.info)]
        return RowResult(draw(slots, row.sample.sampling.seed, row.sample.position), scores=scores)


class FakeLinks:
    """Between hosts, transfers go one at a time and complete only when both ends have them first in line."""

    DEADLINE_MS = 1000

    def __init__(self, host):
        self.host = host
        self.line = deque()
        self.open = {}
        self.peers = set()  # the names of those whose pools it has mapped
        self._broken = set()

    def touched_blocks(self):
        return {block for t in self.open.values() for block in t.target_blocks or t.source_blocks}

    def start(self, transfer):
        self.open[transfer.number] = transfer
        if link_between(self.host.endpoint, transfer.peer) in (LinkKind.GLOO, LinkKind.NCCL):
            self.line.append(transfer)
            if len(self.line) == 1:
                self._issue()
        elif transfer.target_blocks is None:
            self.host.after(0, self._end, transfer, None)
        else:
            self.host.after(self.host.world.delay_ms(), self._copy, transfer, self._peer(transfer))

    def _peer(self, transfer):
        return self.host.world.hosts[int(transfer.peer.name)]

    def _issue(self):
        transfer = self.line[0]
        self.host.after(0 if transfer.channel in self._broken else self.DEADLINE_MS, self._end, transfer, "deadline")
        peer = self._peer(transfer)
        if peer.links.line and peer.links.line[0].number == transfer.number and not self.host.world.loses_transfer():
            ends = sorted(
                [(self, transfer), (peer.links, peer.links.line[0])], key=lambda e: e[1].target_blocks is None
            )
            connect_ms = self.host.world.connect_ms if transfer.channel == transfer.number else 0
            self.host.after(connect_ms + self.host.world.delay_ms(), self._meet, *ends[0], *ends[1])

    @staticmethod
    def _meet(receiver, incoming, sender, outgoing):
        ends = ((receiver, incoming), (sender, outgoing))
        if all(links.host.awake and t.number in links.open and t.channel not in links._broken for links, t in ends):
            receiver._copy(incoming, sender.host)
            sender._end(outgoing, None)

    def _copy(self, transfer, sender):
        for source, target in zip(transfer.source_blocks, transfer.target_blocks, strict=True):
            self.host.model.memory[target] = list(sender.model.memory[source])
        self._end(transfer, "injected" if self.host.world.loses_transfer() else None)

    def _end(self, transfer, error):
        if self.open.pop(transfer.number, None) is None:
            return
        if error:
            self._broken.add(transfer.channel)
            for block in transfer.target_blocks or ():
                self.host.model.memory[block] = [GARBAGE] * self.host.model.info.block_size
        if self.line and self.line[0] is transfer:
            self.line.popleft()
            if self.line:
                self._issue()
        self.host.transfer_ended(transfer.number, error)


class FakeTiers:
    """Each tier does its operations in turn, late, and fails as often as transfers do."""

    def __init__(self, host, sizes, disk):
        """`disk` may be what a dead worker left."""
        self.host, self.sizes = host, sizes
        self.stores = {tier: disk if tier is Tier.DISK else OrderedDict() for tier in sizes}
        self.open = {}
        self._free_ms = dict.fromkeys(sizes, 0.0)

    @property
    def contents(self):
        return {tier: list(store) for tier, store in self.stores.items()}

    def touched_blocks(self):
        return {block for op in self.open.values() for block in op.blocks}

    def submit(self, op):
        world = self.host.world
        if not isinstance(op, TouchBlocks):
            self.open[op.number] = op
        self._free_ms[op.tier] = max(self._free_ms[op.tier], world.now_ms + world.delay_ms()) + 0.001
        self.host.after(self._free_ms[op.tier] - world.now_ms, self._do, op)

    def _do(self, op):
        store, memory = self.stores[op.tier], self.host.model.memory
        if isinstance(op, TouchBlocks):
            for key in filter(store.__contains__, op.keys):
                store.move_to_end(key)
            return
        num_done, lost = 0, set()
        for key, block in zip(op.keys, op.blocks, strict=True):
            fails = self.host.world.loses_transfer()
            if isinstance(op, LoadBlocks):
                memory[block] = list(store[key]) if key in store and not fails else [GARBAGE] * len(memory[block])
                if fails := fails or key not in store:
                    store.pop(key, None)
            elif not fails:
                assert all(isinstance(value, int) for value in memory[block]), "a tier got a block that lacks layers"
                store[key] = list(memory[block])
                lost.discard(key)
                if len(store) > self.sizes[op.tier]:
                    lost.add(store.popitem(last=False)[0])
            if fails:
                break
            num_done += 1
        del self.open[op.number]
        self.host.tier_op_ended(
            TierResult(op.number, num_done, tuple(sorted(lost)), self.host.world.load_ms * num_done)
        )
