"""`kvbaton tune --prices`, and the simulation of pools and stages that it rests on."""

import json

import pytest

from kvbaton.cli import main
from kvbaton.config_file import read_config
from kvbaton.engine.config import Config
from kvbaton.planner import pricing
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.sizing.gpus import GPUS, estimate
from kvbaton.planner.sizing.presets import PRESETS
from kvbaton.planner.workloads.workload import Arrival, Workload


def seconds(workload, prefill_gpu=None, **settings):
    config = Config.parse({"model": "m", "local_prefill": "never"} | settings)
    machine = estimate(PRESETS["llama-3-8b"], config, GPUS["a100"])
    prefill_machine = prefill_gpu and estimate(PRESETS["llama-3-8b"], config, GPUS[prefill_gpu])
    run = simulate(config, machine, workload, prefill_machine=prefill_machine)
    return max(timing.ended_s for timing in run.timings)


def test_stages_multiply_throughput_but_do_not_speed_up_one_stream():
    prompts, stream = Workload((Arrival(0, 4000, 1),) * 8), Workload((Arrival(0, 10, 50),))
    assert 1.8 < seconds(prompts, workers=1) / seconds(prompts, workers=1, pipeline_parallel=2) < 2.05
    assert seconds(stream, workers=1) == pytest.approx(seconds(stream, workers=1, pipeline_parallel=2), rel=0.02)


def test_a_prefill_pool_runs_on_its_own_card():
    prompts = Workload((Arrival(0, 4000, 2),) * 8)
    assert seconds(prompts, "a100", prefill={}) > 2 * seconds(prompts, "h100", prefill={})


def test_a_card_gets_stages_only_where_one_node_cannot_hold_the_model():
    workload = Workload((Arrival(0, 100, 10),) * 2)
    prices = {GPUS["l40s"]: 1, GPUS["b200"]: 6}
    kinds = pricing.worker_kinds(PRESETS["qwen3-235b-a22b"], Config(model="m"), prices, workload, 35)
    assert {str(kind): kind.price for kind in kinds} == {"l40s tp8 pp2": 16, "b200 tp4": 24, "b200 tp8": 48}


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("model: some/model\nworkers: 7\nslo: {gap_ms: 15}\n")
    return path


def test_from_prices_to_a_config_with_two_pools(config, capsys, monkeypatch):
    monkeypatch.setattr(pricing, "_DEGREES", (1,))
    monkeypatch.setattr(pricing, "_NUM_KINDS", 1)
    flags = [
        "--preset",
        "llama-3-8b",
        "--prices",
        "l40s=0.5",
        "H20=1.5",
        "--budget",
        "2.5",
        "--requests",
        "60",
        "--json",
    ]
    assert main(["tune", str(config), "2000:100", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    values = [plan["good_requests_per_price"] for plan in found["plans"]]
    assert values == sorted(values, reverse=True) and all(plan["price"] <= 2.5 for plan in found["plans"])
    written = read_config(config.with_suffix(".tuned.yaml"))
    assert (written.prefill.accelerator, written.decode.accelerator, written.workers) == ("L40S", "H20", None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prices", "h100=3", "--budget", "2"], "the cheapest worker, h100 tp1, costs 3"),
        (["--prices", "h100=3", "H100=2"], "gives a card twice"),
        (["--prices", "h100=3", "--gpu", "h100"], "no use for --gpu"),
        (["--budget", "9"], "--budget needs --prices"),
    ],
)
def test_mistakes_are_named(config, capsys, flags, cause):
    assert main(["tune", str(config), "200:20", "--requests", "9", "--preset", "llama-3-8b", *flags]) != 0
    assert cause in capsys.readouterr().err
