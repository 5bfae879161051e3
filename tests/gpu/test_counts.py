"""What the host does in a step of Llama-3-8B's shape, as a worker plans it. benchmarks/host_time.py times the same."""

import pytest
import torch

from .dry import CHUNK_TOKENS, MAX_BATCH, STEP_MS, add_request, decoding_worker, dry_runner
from .standins import Watch


@pytest.fixture(scope="module")
def dry():
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, threads only wait for each other
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield dry_runner(monkeypatch, mixed_tokens=(384, 2560))
    torch.set_num_threads(num_threads)


def watch_next_step(machine, runner, worker):
    """Plan and launch it while the step before is in flight, and then collect that one."""
    with Watch(machine) as watch:
        plan = worker.plan()
        runner.launch(plan)
    worker.absorb(runner.collect(), STEP_MS)
    return plan, watch


def test_decoding_reads_nothing_and_uploads_the_same_at_any_context(dry):
    machine, runner = dry
    costs = []
    for context in (64, 4096):
        worker = decoding_worker(runner, MAX_BATCH, context)
        before, _ = watch_next_step(machine, runner, worker)
        plan, watch = watch_next_step(machine, runner, worker)
        runner.collect()
        assert [row.carried_from for row in plan.rows] == list(range(MAX_BATCH))
        assert "read" not in watch.log and watch.log.count("graph") == 1
        num_new_tables = sum(row.blocks is not old.blocks for row, old in zip(plan.rows, before.rows, strict=True))
        assert num_new_tables <= MAX_BATCH // runner.info.block_size
        assert plan.rows[0].sample.history is before.rows[0].sample.history
        costs.append((len(watch.launches), watch.uploaded_bytes))
    short, long = costs
    assert short == long and len(watch.launches) < 25 and watch.uploaded_bytes < 50_000


@pytest.mark.parametrize("prompts", [(100,), (20, 30, 40), (CHUNK_TOKENS,)])
def test_a_mixed_step_is_one_graph_and_reads_nothing(dry, prompts):
    machine, runner = dry
    num_streams = MAX_BATCH - len(prompts)
    worker = decoding_worker(runner, num_streams, context=64)
    for number, length in enumerate(prompts, start=num_streams):
        add_request(worker, number, (number,) * length)
    plan, watch = watch_next_step(machine, runner, worker)
    runner.collect()
    assert [len(row.token_ids) for row in plan.rows] == [1] * num_streams + list(prompts)
    assert "read" not in watch.log and watch.log.count("graph") == 1
    assert len(watch.launches) < 30
