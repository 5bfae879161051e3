"""The image's entry point and health check, run as docs/docker.md runs them. In order, as they share a container."""

import pytest
import yaml

from .containers import Container, read_image
from .machines import PATIENT, TINY, pythonpath
from .programs import find_program

IMAGE = read_image("cpu")


@pytest.fixture(scope="module")
def container(machines):
    find_program("curl")
    host = machines.add("container")
    (host.home / "user/config.yaml").write_text(yaml.safe_dump(TINY | {"timeouts": PATIENT}))
    container = Container(host, IMAGE, machines.secrets | {"PYTHONPATH": pythonpath(several_nodes=False)})
    container.start([*IMAGE.entrypoint, "config.yaml", "--workers", "1"])
    machines.wait_until_serving(container.is_running, container.output)
    return container


def test_the_health_check_passes_with_no_key_and_past_a_proxy(container):
    command = ["env", "http_proxy=http://127.0.0.1:1", *IMAGE.health_check]
    assert '"ok"' in container.execute(command)


def test_only_http_listens_beyond_loopback(container):
    listening = [line.split()[3] for line in container.host.run("ss -Hltnp").splitlines() if "sshd" not in line]
    assert [address for address in listening if "127.0.0.1" not in address] == ["0.0.0.0:8000"]


def test_it_runs_with_care(machines, container):
    machines.check_care(container.output())


def test_it_refuses_to_start_with_no_key(container):
    output = container.execute(["env", "-u", "KVBATON_API_KEY", *IMAGE.entrypoint, "config.yaml"], status=1)
    assert "there is no key" in output


def test_sigterm_drains(machines, container):
    machines.check_drain(container.terminate)
    assert container.wait() == 0
    container.execute(IMAGE.health_check, status=7)  # curl could not connect
