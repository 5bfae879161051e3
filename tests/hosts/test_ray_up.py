"""The life of one deployment, in order: each test goes on from where the last left it."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import pytest
import yaml

from kvbaton import AuthenticationError, Client

from .network import CHECKOUT, until

pytestmark = pytest.mark.timeout(900)

GREEDY = {"temperature": 0, "ignore_eos": True}
LONG = GREEDY | {"max_tokens": 1000}
PROMPTS = [f"{index}: the road between the two hosts " * 4 for index in range(4)]


def _workers(deployment):
    return deployment.client.status()["workers"]


def _nodes(deployment):
    return sorted(worker["node"] for worker in _workers(deployment))


def _tokens(pieces):
    return [token for piece in pieces for token in piece.token_ids]


@pytest.fixture(scope="module")
def undisturbed(deployment):
    def answer(prompt):
        return deployment.client.generate(prompt, cache_salt="kept apart", **LONG).token_ids

    with ThreadPoolExecutor() as threads:
        return list(threads.map(answer, PROMPTS))


def _survive(deployment, undisturbed, fault):
    """Strike the second host while it decodes. The streams go on, unchanged."""
    client = deployment.client
    client.set_ratio("colocated")  # roles then go by id, whichever worker happened to join first
    client.set_ratio("1:1")
    assert {worker["role"]: worker["node"] for worker in _workers(deployment)}["decode"] == deployment.second.address
    before = client.status()["totals"]

    *early, late = (client.stream(prompt, **LONG) for prompt in PROMPTS)
    streams = [chain(list(islice(stream, 3)), stream) for stream in early]  # the third token is the decode worker's
    fault()
    last = _tokens(late)  # it starts only now, so its handoff meets the fault

    assert [*map(_tokens, streams), last] == undisturbed
    after = client.status()["totals"]
    assert after["lost_workers"] == before["lost_workers"] + 1
    assert after["replays"] > before["replays"]
    until(lambda: not any(worker["blocks"]["used"] for worker in _workers(deployment)), "every block to be free")


def test_ray_up_waits_for_the_nodes_and_leaves_a_worker_on_each_host(deployment):
    assert "2 of 2 nodes have joined" in deployment.output
    assert "serving tests/gated at http://127.0.0.1:8000" in deployment.output
    assert "Traceback" not in deployment.output
    assert _nodes(deployment) == [deployment.head.address, deployment.second.address]


def test_kv_crosses_hosts_over_gloo(deployment):
    trace = deployment.client.generate("The first answer. " * 8, max_tokens=8, **GREEDY).trace
    assert trace.link == "gloo"
    assert trace.blocks_moved > 0


def test_the_checkout_arrives_without_private_folders(deployment):
    for host in (deployment.head, deployment.second):
        names = set((host.home / "installed").read_text().split())
        assert {"./pyproject.toml", "./kvbaton/engine", "./engine/config.py", "./removed_later.py"} <= names
        assert not names & {"./.git/", "./.venv/"}


def test_secrets_work_on_every_host_and_show_nowhere(deployment):
    hosts = (deployment.head, deployment.second)
    downloaders = [who for who, file in deployment.hub.downloads if file == "model.safetensors"]
    assert sorted(downloaders) == [host.address for host in hosts]
    with deployment.laptop.entered(), Client(api_key="wrong") as stranger, pytest.raises(AuthenticationError):
        stranger.generate("Hello", max_tokens=1)

    ray_token = (deployment.laptop.home / ".ray/auth_token").read_text().strip()
    shown = {"ray up": deployment.output}
    for host in hosts:
        shown[f"processes on {host.name}"] = host.run("ps -eww -o args=")
        for path in chain(host.home.rglob("*"), (host.folder / "tmp/ray").rglob("*")):
            if path.is_file() and path.name not in ("secrets.env", "auth_token"):
                shown[str(path)] = path.read_text(errors="replace")
    for secret in (deployment.api_key, deployment.hub_token, ray_token):
        assert not [place for place, text in shown.items() if secret in text]


def test_ray_refuses_another_token(deployment):
    command = f"RAY_AUTH_MODE=token RAY_AUTH_TOKEN={'0' * 64} ray status --address {deployment.head.address}:6379"
    assert "AuthenticationError" in deployment.laptop.run(command, status=1)


def test_a_cut_link_changes_no_token(deployment, undisturbed):
    try:
        _survive(deployment, undisturbed, lambda: deployment.network.cut(deployment.second))
        until(lambda: _nodes(deployment) == [deployment.head.address] * 2, "a replacement on the head")
    finally:
        deployment.network.mend(deployment.second)


def test_ray_up_again_upgrades_every_host(deployment):
    (deployment.checkout / "removed_later.py").rename(deployment.checkout / "added_later.py")
    deployment.edit("cluster.yaml", lambda settings: settings.update(served_model_name="upgraded"))
    deployment.ray_up()
    assert "stopped the cluster at" in deployment.output
    assert deployment.client.status()["model"] == "upgraded"
    assert _nodes(deployment) == [deployment.head.address, deployment.second.address]
    for host in (deployment.head, deployment.second):
        assert re.findall(r"\w+_later.py", (host.home / "installed").read_text()) == ["added_later.py"]
    assert sum(file == "model.safetensors" for _, file in deployment.hub.downloads) == 2


def test_a_stage_on_each_host_gives_one_stages_tokens_and_may_be_killed(deployment, undisturbed):
    head, second, client = deployment.head, deployment.second, deployment.client
    configs = head.home / ".kvbaton/configs"
    settings = yaml.safe_load((configs / "cluster.yaml").read_text()) | {"workers": 1, "pipeline_parallel": 2}
    (configs / "stages.yaml").write_text(yaml.safe_dump(settings))
    head.run("kvbaton stop; bash ~/.kvbaton/configs/node.sh serve stages.yaml")
    try:
        (worker,) = _workers(deployment)
        assert sorted(worker["rank_nodes"]) == [head.address, second.address]
        streams = [client.stream(prompt, **LONG) for prompt in PROMPTS]
        streams = [chain(list(islice(stream, 3)), stream) for stream in streams]
        (pid,) = re.findall(r"(\d+) ray::RankActor", second.run("ps -eww -o pid=,args="))
        second.run(f"kill -9 {pid}")
        assert list(map(_tokens, streams)) == undisturbed
        assert client.status()["totals"]["replays"]
    finally:
        head.run("kvbaton stop; bash ~/.kvbaton/configs/node.sh serve cluster.yaml")


def test_a_lost_node_changes_no_token(deployment, undisturbed):
    _survive(deployment, undisturbed, deployment.second.power_off)


def test_stop_ends_kvbaton_and_leaves_ray(deployment):
    head = deployment.head
    output = deployment.laptop.run("cd checkout; ray exec configs/ray-hosts.yaml 'kvbaton stop'")
    assert "stopped the cluster at http://127.0.0.1:8000" in output
    until(
        lambda: not re.search("kvbaton.daemon|ray::(Head|FrontEnd|Rank)", head.run("ps -eww -o args=")),
        "kvbaton to end",
    )
    assert "raylet" in head.run("ps -e")
    assert "no detached cluster is running" in head.run("kvbaton stop")


def test_too_small_a_ray_says_what_is_missing(deployment):
    def refusal(device, num_workers):
        settings = f"{{model: tests/gated, timeouts: {{start_s: 0.1}}, device: {device}, workers: {num_workers}}}"
        (deployment.head.home / f"{device}.yaml").write_text(settings)
        return deployment.head.run(f"kvbaton serve {device}.yaml --address auto --detach --port 0", status=1)

    with ThreadPoolExecutor() as threads:
        cpus, gpus = threads.map(refusal, ("cpu", "cuda"), (5, 3))
    assert re.search(r"too few CPUs: 5 needed for 5 workers, \d available", cpus)
    assert "too few GPUs: 3 needed for 3 workers, 2 available" in gpus


def test_nothing_stays_reserved_and_each_worker_sees_its_own_gpu(deployment):
    output = deployment.head.run(f"python {CHECKOUT}/tests/hosts/pretend_gpus.py")
    assert "earlier reservations: {'REMOVED'}" in output
    assert "visible: ['2', '3']" in output
