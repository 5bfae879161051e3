"""The KubeRay manifest's commands, variables, volumes and probes, on a head pod and a worker pod. In order."""

import secrets

import pytest
import yaml

from .machines import PATIENT, TINY
from .network import until
from .pods import Pod, read_manifest

RAY_TOKEN = secrets.token_hex(32)


@pytest.fixture(scope="module")
def pods(machines):
    manifest = read_manifest()
    config = yaml.safe_load(manifest["ConfigMap"]["data"]["config.yaml"]) | TINY | {"workers": 1}
    config["timeouts"] |= PATIENT
    files = {"config.yaml": yaml.safe_dump(config)}
    known = {"kvbaton": machines.secrets, "kvbaton-ray": {"token": RAY_TOKEN}}
    cluster = manifest["RayCluster"]["spec"]

    head_host, worker_host = machines.add("head"), machines.add("worker")
    head = Pod(head_host, cluster["headGroupSpec"], head_host, files, known)
    until(lambda: "for more CPUs" in head.output() or not head.is_running(), "the head to wait for workers")
    assert head.is_running(), head.output()
    assert head.probes() == [False] * 3
    worker = Pod(worker_host, cluster["workerGroupSpecs"][0], head_host, files, known)
    machines.wait_until_serving(
        lambda: head.is_running() and worker.is_running(), lambda: head.output() + worker.output()
    )
    return head, worker


def test_the_worker_is_in_its_pod_and_every_probe_passes(machines, pods):
    head, worker = pods
    assert [item["node"] for item in machines.client.status()["workers"]] == [worker.host.address]
    assert head.probes() == worker.probes() == [True] * 3


def test_kuberays_init_container_is_let_in_and_a_stranger_is_not(pods):
    head, worker = pods
    command = ["ray", "health-check", "--address", f"{head.host.address}:6379"]
    worker.execute(command)
    assert "AuthenticationError" in worker.execute(["env", f"RAY_AUTH_TOKEN={'0' * 64}", *command], status=1)


def test_a_job_is_kept_on_the_claimed_volume(machines, pods):
    head, _ = pods
    job = machines.client.submit(["One, two,", "A, B,"], max_tokens=4)
    assert len(list(job.results())) == 2
    assert list(head.volume("state").glob(f"jobs/{job.id}*"))


def test_it_runs_with_care(machines, pods):
    machines.check_care("".join(pod.output() for pod in pods), more_secrets=[RAY_TOKEN])


def test_sigterm_to_every_pod_at_once_drains(machines, pods):
    machines.check_drain(lambda: [pod.terminate() for pod in reversed(pods)])
    assert [pod.wait() for pod in pods] == [0, 0]
    assert not [line for pod in pods for line in pod.output().splitlines() if "Traceback" in line]
