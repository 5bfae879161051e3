import json
from dataclasses import replace

import pytest
from msgspec import structs

from kvbaton.cli import main
from kvbaton.cli.tune import profile_here
from kvbaton.config_file import read_config
from kvbaton.engine.config import Config
from kvbaton.engine.errors import RequestError
from kvbaton.planner.bench.timings import Summary
from kvbaton.planner.simulator import tuning
from kvbaton.planner.simulator.profile import resized
from kvbaton.planner.sizing.models import find_spec
from kvbaton.planner.workloads.workload import synthetic
from tests.checkpoints import tiny_checkpoint
from tests.planner.simulator.test_simulator import MACHINE

ESTIMATE = ["--gpu", "l4", "--preset", "llama-3-8b"]
RUN = Summary(1, 10_000, 0, 0.95, 100, 100, {}, {}, {}, [])


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("model: some/model\nworkers: 2\nslo: {gap_ms: 400}\nserver: {api_key: secret}\n")
    path.chmod(0o600)
    return path


def tuned(goodput_of, counts, needed_rate=None):
    def try_all(configs):
        sizes = ((config, config.chunk_tokens or 256, config.kv.block_size or 32) for config in configs)
        return [tuning.TrialResult(*each, goodput_of(each[0]), RUN) for each in sizes]

    best, results = tuning.tune(Config.parse({"model": "none"}), counts, needed_rate, try_all)
    return best, " ".join(tuning.verdict(best, results, needed_rate))


def test_the_sweep_finds_the_peak_and_ignores_noise():
    def goodput_of(config):
        gain = {1024: 1.2}.get(config.chunk_tokens, 1) * {16: 1.02}.get(config.kv.block_size, 1)
        return {"3:1": 10, "colocated": 5}.get(config.ratio, 7) * gain

    best, verdict = tuned(goodput_of, [4])
    assert (best.ratio, best.chunk_tokens, best.block_size) == ("3:1", 1024, 32)
    assert "Splitting wins" in verdict


def test_it_says_when_colocated_wins_and_takes_the_fewest_workers_that_do():
    best, verdict = tuned(lambda config: config.workers * (2 if config.ratio == "colocated" else 1), [2, 4, 8], 7)
    assert (best.workers, best.ratio) == (4, "colocated")
    assert "Colocated wins" in verdict


def test_from_a_data_sheet_to_a_config(config, tmp_path, capsys):
    plot = tmp_path / "ratios.svg"
    assert (
        main(
            [
                "tune",
                str(config),
                "200:20",
                "--ttft-ms",
                "800",
                "--requests",
                "40",
                *ESTIMATE,
                "--json",
                "--plot",
                str(plot),
            ]
        )
        == 0
    )
    found, output = json.loads(capsys.readouterr().out), tmp_path / "cluster.tuned.yaml"
    assert found["estimated"] and any("not measured" in note for note in found["notes"])
    assert {(each["workers"], each["ratio"]) for each in found["results"]} == {
        (1, "colocated"),
        (2, "colocated"),
        (2, "1:1"),
    }
    written = read_config(output, {})
    assert (written.workers, written.ratio) == (found["best"]["workers"], found["best"]["ratio"])
    assert (written.slo.gap_ms, written.server) == (400, read_config(config, {}).server)
    assert output.stat().st_mode & 0o777 == 0o600
    assert "<svg" in plot.read_text()


def simulated(workload, machine, **settings):
    """What `tune` picks for two workers, the best goodput of each ratio, and the verdict."""

    def try_all(configs):
        return [tuning.evaluate(tuning.Trial(config, resized(machine, config), workload)) for config in configs]

    best, results = tuning.tune(Config.parse({"model": "none"} | settings), [2], None, try_all)
    assert [result.goodput for result in results] == sorted((result.goodput for result in results), reverse=True)
    goodputs = {result.ratio: result.goodput for result in reversed(results)}
    return best, goodputs, " ".join(tuning.verdict(best, results, None))


def test_the_simulator_ranks_colocated_first_when_nearly_all_work_is_prefill():
    best, goodputs, verdict = simulated(
        synthetic("1000:2", 100), MACHINE, local_prefill="never", slo={"gap_ms": 1000, "ttft_ms": 1000}
    )
    assert best.ratio == "colocated" and "Colocated wins" in verdict
    assert goodputs["colocated"] / goodputs["1:1"] > 1.8  # two workers prefill, against one


def test_the_simulator_ranks_a_split_first_when_a_stream_leaves_no_time_for_prefill():
    best, goodputs, verdict = simulated(synthetic("1000:40", 60), MACHINE, slo={"gap_ms": 25, "ttft_ms": 1000})
    assert best.ratio == "1:1" and "Splitting wins" in verdict
    assert goodputs["1:1"] > 1.2 * goodputs["colocated"] > 0  # a step of 25 ms spends 10 on reading the weights


def test_a_short_workload_is_repeated_and_finds_the_goodput_of_a_long_one():
    config = Config.parse({"model": "none", "workers": 2})
    short, long = (tuning.evaluate(tuning.Trial(config, MACHINE, synthetic("500:8", count))) for count in (4, 400))
    assert short.found_limit and short.run.requests > 4
    assert short.goodput == pytest.approx(long.goodput, rel=0.3)


def test_the_copies_of_a_workload_share_nothing():
    twice = synthetic("prefix", 2).at_rate(1).repeated(2)
    assert [each.at_s for each in twice.arrivals] == pytest.approx([0, 1, 2, 3])
    assert [each.segments for each in twice.arrivals] == [(0,), (0,), (1,), (1,)]


def test_with_no_limit_found_nothing_is_saved(config, capsys, monkeypatch):
    monkeypatch.setattr(tuning, "_MAX_SIMULATION_WORK", 0)
    monkeypatch.setattr("kvbaton.cli.tune._try_all", lambda trials: list(map(tuning.evaluate, trials)))
    assert main(["tune", str(config), "20:4", "--requests", "4", *ESTIMATE]) == 1
    assert "No limit was found" in capsys.readouterr().out and list(config.parent.iterdir()) == [config]


def test_a_window_lets_requests_be_longer_than_the_pool():
    config, workload = Config.parse({"model": "none"}), synthetic("1000:10")
    small_pool = replace(MACHINE, info=structs.replace(MACHINE.info, num_blocks=16))
    with pytest.raises(RequestError, match="limit of 512 tokens"):
        tuning.check_lengths(config, small_pool, workload)
    windowed = replace(small_pool, info=structs.replace(small_pool.info, window=64))
    tuning.check_lengths(config, windowed, workload)
    with pytest.raises(RequestError, match="limit of 4,096 tokens"):
        tuning.check_lengths(config, windowed, synthetic("5000:10"))


@pytest.mark.parametrize(
    ("model", "kv", "expected"),
    [({}, {"window": 64, "sink_tokens": 4}, (64, 4)), ({"family": "mistral", "sliding_window": 48}, {}, (48, 0))],
    ids=["the config's", "the model's own"],
)
def test_a_profile_has_the_window_that_the_cluster_runs_with(tmp_path, model, kv, expected):
    folder = tiny_checkpoint(tmp_path / "model", vocab_size=30_000, **model)
    settings = {"model": folder, "device": "cpu", "workers": 1, "max_batch": 8, "kv": {"memory": "4MiB"} | kv}
    info = profile_here(Config.parse(settings), find_spec(str(folder))).info
    assert (info.window, info.sink_tokens) == expected


def test_from_a_profile_of_a_real_cluster(tmp_path, capsys):
    model = tiny_checkpoint(tmp_path / "model", vocab_size=30_000)
    config = tmp_path / "cluster.yaml"
    config.write_text(json.dumps({"model": str(model), "device": "cpu", "max_batch": 8, "kv": {"memory": "4MiB"}}))
    assert main(["tune", str(config), "100:10", "--requests", "20", "--workers", "2", "--ttft-ms", "100"]) == 0
    printed, progress = capsys.readouterr()
    assert "simulating: 100%" in progress
    assert "Step costs are profiled here" in printed and "1:1 |#" in printed and "colocated |#" in printed
    assert read_config(tmp_path / "cluster.tuned.yaml", {}).workers == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mixed", "--preset", "llama-3-8b"], "give --gpu too"),
        (["mixed", "--gpu", "l4", "--preset", "llama-3-70b"], "raise tensor_parallel"),
        (["900000:10", *ESTIMATE], "try a lower --scale"),
        (["mixed", *ESTIMATE, "-o", "/no/such/folder.yaml"], "cannot write"),
        (["missing.csv", *ESTIMATE], "nor a trace file"),
    ],
)
def test_bad_input_is_refused_before_any_work(config, capsys, arguments, cause):
    assert main(["tune", str(config), *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert list(config.parent.iterdir()) == [config]
