import json
import sys

import pytest

from benchmarks import compare
from kvbaton.cli import main
from kvbaton.planner.bench.load import Target
from kvbaton.planner.workloads.workload import synthetic
from tests.planner.conftest import Peer

PATIENT = ["--ttft-ms", "60000", "--gap-ms", "60000"]


@pytest.fixture
def bench(capsys):
    def run(server, *arguments):
        assert main(["bench", "--url", server.url, "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_against_kvbaton_with_a_key(served, bench, capsys, monkeypatch):
    served.service.reset(server={"api_key": "key"})
    assert main(["bench", "8:5", "--url", served.url]) == 1
    assert "KVBATON_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("KVBATON_API_KEY", "key")
    result = bench(served, "8:5", "--requests", "6", *PATIENT)
    [run] = result["runs"]
    assert (result["model"], run["requests"], run["good_share"], run["notes"]) == (served.model, 6, 1, [])
    assert "prompts are words" in result["notes"][0]  # the ids are beyond this tiny vocabulary


def test_every_kind_of_failure_counts_as_bad(peer, bench):
    peer.faults = [None, "refuse", "hang up", "cut", "error", "garbage", "stop early"]
    [run] = bench(peer, "solo", "--requests", "10", "--scale", "0.05", *PATIENT)["runs"]
    assert (run["requests"], run["failed"], run["good_share"]) == (10, 5, 0.5)
    assert run["notes"] == [
        "2 failed: the stream ended before the answer did",
        "1 failed: HTTP 429: not [2Jnow",
        "1 failed: the stream failed: {'message': 'out of memory'}",
        "1 failed in other ways",
        "1 answers ended early, so the server did less work than was asked",
    ]


def test_a_stall_is_a_gap_and_a_long_one_a_failure(peer, monkeypatch):
    target, peer.faults = Target.find(peer.url), ["stall", "stall"]
    [timing] = target.run(synthetic("8:3", 1))
    assert len(timing.waits_ms) == timing.num_tokens == 3 and sum(timing.waits_ms[:2]) >= 300
    monkeypatch.setattr("kvbaton.planner.bench.load.SILENCE_S", 0.05)
    assert target.run(synthetic("8:3", 1))[0].error == "no token for 0.05 s"


def test_a_server_that_has_gone_fails_each_request():
    with Peer([]) as peer:
        target = Target.find(peer.url)
    assert [timing.error[:14] for timing in target.run(synthetic("8:3", 3))] == ["cannot connect"] * 3


def test_requests_keep_to_their_times_and_their_concurrency(peer):
    target, paced = Target.find(f"{peer.url}/v1/"), synthetic("8:2", 5).at_rate(40)
    pairs = zip(paced.arrivals, target.run(paced), strict=True)
    assert all(timing.sent_s > arrival.at_s - 0.005 for arrival, timing in pairs)
    first, second = target.run(synthetic("solo", 2))
    assert first.ended_s <= second.sent_s
    assert len({tuple(body["prompt"]) for body in peer.bodies}) == len(peer.bodies) == 8


def test_a_server_without_ignore_eos(peer, bench):
    peer.unknown_field = "ignore_eos"
    assert bench(peer, "8:2", "--requests", "2")["runs"][0]["failed"] == 0
    assert len(peer.bodies[-1]["prompt"].split()) == 8


def test_a_sweep_as_a_table_and_a_plot(peer, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    peer.faults = [None] * 5 + ["refuse"] * 4
    arguments = ["8:3", "--requests", "4", "--rate", "50,100", "--plot", str(tmp_path / "plot.svg"), *PATIENT]
    assert main(["bench", "--url", peer.url, *arguments]) == 0
    _, slow, fast, _, verdict = capsys.readouterr().out.splitlines()
    assert (slow.split()[:3], fast.split()[:3]) == (["50", "100.0%", "0/4"], ["100", "0.0%", "4/4"])
    assert verdict == "goodput: 50 requests/s (100 was too many)"
    assert "Time to first token" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["solo", "--plot", "plot.png"], "pip install matplotlib"),
        (["sol"], "none of solo"),
        (["solo", "--requests", "0"], "at least 1"),
        (["solo", "--requests", "1", "--rate", "auto"], "at least 2"),
        (["solo", "--url", "ftp://127.0.0.1"], "not a server's URL"),
    ],
)
def test_mistakes_are_found_before_any_load(peer, capsys, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--url", peer.url, *arguments]) == 1
    assert message in capsys.readouterr().err and not peer.bodies


def test_compare_alternates_and_keeps_a_failed_round_in_sight(peer, capsys, tmp_path):
    with Peer(peer.journal) as other:
        other.faults = [None, "refuse"]
        arguments = ["--workloads", "8:2", "--requests", "1", "--json", str(tmp_path / "runs.jsonl")]
        compare.main([f"ours={peer.url}", f"theirs={other.url}", *arguments])
    assert peer.journal[2:] == [peer, other, other, peer, peer, other]
    *_, ours, theirs = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (ours[0], ours[3], ours[6], theirs[3]) == ("ours", "0/3", "1.00x", "1/3")
    assert len((tmp_path / "runs.jsonl").read_text().splitlines()) == 6


def test_it_says_which_limit_was_broken(peer, capsys):
    peer.faults = [None, "stall"]
    assert main(["bench", "8:3", "--url", peer.url, "--requests", "2", "--ttft-ms", "0.001", "--gap-ms", "250"]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[1].split()[-2:] == ["2", "1"]
    assert "2 had their first token after more than 0.001 ms" in printed.err
    assert "1 had a gap of more than 250 ms" in printed.err


def test_real_prompts_keep_their_settings_and_each_run_has_its_own_salt(served, bench, tmp_path):
    lines = ["one", {"Prompt": "two", "max_tokens": 2, "id": 7}, {"messages": [{"role": "user", "content": "three"}]}]
    (path := tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    served.service.script = served.ids("abcd")
    runs = bench(served, str(path), "--max-tokens", "4", "--rate", "50,60", *PATIENT)["runs"]
    assert [(run["requests"], run["good_share"]) for run in runs] == [(3, 1)] * 2
    requests = [stream.request for stream in served.service.streams[1:]]
    prompts = {served.tokenizer.decode(list(request.prompt)): request.max_tokens for request in requests}
    assert (prompts.pop("one"), prompts.pop("two")) == (4, 2) and "three" in prompts.popitem()[0]
    assert len({request.cache_salt for request in requests}) == 2


def test_chat_times_each_token_once(served, bench, tmp_path):
    served.service.script = served.ids("abcd")
    [timing] = Target.find(served.url, chat=True).run(synthetic("3:4", 1))
    assert len(timing.waits_ms) == timing.num_tokens == 4 and "user" in served.prompt_text()
    (path := tmp_path / "prompts.TXT").write_text('\n"Why," she asked\n')
    assert bench(served, str(path), "--chat", "--max-tokens", "2")["runs"][0]["requests"] == 1
    assert '"Why," she asked' in served.prompt_text() and "user" in served.prompt_text()


def test_a_server_without_cache_salt(peer, bench, tmp_path):
    peer.unknown_field = "cache_salt"
    (path := tmp_path / "prompts.txt").write_text("Hello")
    result = bench(peer, str(path))
    assert "earlier one in its cache" in result["notes"][0] and peer.bodies[-1]["max_tokens"] == 256


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b'"a"\n\n{"text": "b"}', [], "line 3: an item should have either `prompt` or `messages`"),
        (b'{"prompt": "a", "n": 2}', [], "leave out `n`"),
        (b'"caf\xe9"', [], "line 1 is not UTF-8"),
        (b"My prompts\n", [], "Prompts are a job's JSONL"),
        (b'"a"', ["--scale", "2"], "--scale cannot change"),
        (b"TIMESTAMP,ContextTokens,GeneratedTokens\n0,1,1", ["--max-tokens", "2"], "is for a file of prompts"),
    ],
)
def test_a_bad_file_is_refused_before_any_load(peer, capsys, tmp_path, content, flags, message):
    (path := tmp_path / "prompts.jsonl").write_bytes(content)
    assert main(["bench", "--url", peer.url, str(path), *flags]) == 1
    assert message in capsys.readouterr().err and not peer.bodies
