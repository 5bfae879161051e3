"""Block tables that stay on the device are those that a fresh build gives, and a step uploads only what is new."""

import random

import pytest
import torch

from kvbaton.engine.backends.batch import Batch
from kvbaton.engine.backends.cuda import device
from kvbaton.engine.backends.cuda.inputs import stage
from kvbaton.engine.backends.cuda.tables import Tables
from kvbaton.engine.step import Row

BLOCK_SIZE = 4


def assert_same_as_built_whole(batch, inputs):
    whole = torch.from_numpy(batch.tables)
    needed = torch.arange(whole.shape[2]) < torch.from_numpy(batch.widths)[:, None]
    row_of_token = torch.from_numpy(batch.counts).long()
    for table, group in zip(whole, inputs.groups, strict=True):
        found = torch.cat([group.singles.tables, group.chunks.tables]).cpu()
        assert torch.equal(found * needed, table)
        written = table[torch.repeat_interleave(row_of_token), batch.positions // BLOCK_SIZE]
        assert torch.equal(group.blocks.cpu(), written)
        assert group.singles.tables.data_ptr() % 16 == group.chunks.tables.data_ptr() % 16 == 0


@pytest.mark.parametrize(("num_groups", "num_state_blocks"), [(1, 0), (3, 2)])
def test_sequences_that_come_pause_and_start_again(gpu, num_groups, num_state_blocks):
    rng, tables, progress = random.Random(0), Tables(num_groups), {}
    for step in range(300):
        rows = []
        for sequence_id in rng.sample(range(20), rng.randint(1, 1 + step // 50)):
            continues = sequence_id in progress and rng.random() < 0.9
            if not continues:
                blocks = tuple(rng.choices(range(1, 10_000), k=num_state_blocks + 200 * num_groups))
                progress[sequence_id] = rng.randrange(1 + step // 4), blocks
            start, blocks = progress[sequence_id]
            count = rng.choice([1, 1, 1, 7])
            rows.append(Row(sequence_id, start, (0,) * count, blocks, continues=continues))
            progress[sequence_id] = start + count, blocks
        batch = Batch.of(rows, BLOCK_SIZE, num_groups, num_state_blocks)
        assert_same_as_built_whole(batch, stage(batch, tables))


def test_a_step_uploads_as_much_for_long_contexts_as_for_short(machine, monkeypatch):
    sizes, upload = [], device.upload
    monkeypatch.setattr(device, "upload", lambda array, into=None: (sizes.append(array.size), upload(array, into))[1])

    def uploaded_in_two_steps(context):
        tables, blocks = Tables(1), tuple(range(context))
        for start in (context - 2, context - 1, context):  # the last needs another block
            if start == context - 1:
                sizes.clear()
            rows = [Row(each, start, (0,), blocks, continues=start >= context - 1) for each in range(8)]
            stage(Batch.of(rows, BLOCK_SIZE), tables)
        return sum(sizes)

    assert uploaded_in_two_steps(20) == uploaded_in_two_steps(20_000)
