"""The benchmarks run the steps that they name. Nothing here looks at a time."""

import runpy
import sys
from pathlib import Path

import torch

from kvbaton.engine.runtime.runner import ModelRunner

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run_script(monkeypatch, name, *arguments):
    """Returns the plans that it launched."""
    plans, launch = [], ModelRunner.launch
    torch.set_num_threads(1)
    monkeypatch.setattr(ModelRunner, "launch", lambda runner, plan: (plans.append(plan), launch(runner, plan)))
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(BENCHMARKS / name), run_name="__main__")
    return plans


def test_the_gpu_benchmark_samples_penalizes_and_mixes(monkeypatch, capsys):
    plans = run_script(monkeypatch, "gpu.py", "--tiny", "--device", "cpu", "--batches", "3")
    batches = [plan.rows for plan in plans if len(plan.rows) == 3]
    assert any(rows[0].sample.sampling.top_p < 1 and rows[0].sample.sampling.has_penalty for rows in batches)
    assert any(rows[0].start >= 4 * rows[1].start for rows in batches)
    assert any([len(row.token_ids) for row in rows] == [1, 1, 6] for rows in batches)
    printed = capsys.readouterr().out
    assert all(f"| {case}" in printed for case in ("top-p |", "top-p and penalties", "ragged", "mixed"))


def test_the_hosts_time_is_that_of_full_steps_planned_ahead(monkeypatch, capsys):
    plans = run_script(monkeypatch, "host_time.py", "--contexts", "64", "--steps", "3")
    assert all([row.carried_from for row in plan.rows] == list(range(256)) for plan in plans[-3:])
    assert "\n| 64 | " in capsys.readouterr().out
