"""One deployment for the tests of `ray up`, made as docs/deploy.md says, and bare machines for the other ways."""

import contextlib
import secrets
import shutil
import socket
import subprocess
import sys

import pytest
import yaml

from kvbaton import Client
from tests.checkpoints import tiny_checkpoint

from .hub import GatedHub
from .machines import Machines
from .network import CHECKOUT, QUIET_PYTHONPATH, Network, until, why_not

# Ray asks the cloud metadata addresses only on a head without ~/ray_bootstrap_config.yaml, which `ray up` puts there.
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# The head has room for both workers and is the larger, so left to Ray they would both be there.
HEAD = QUIET | {
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "GPU": 2}',
    "CUDA_VISIBLE_DEVICES": "2,3",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
SECOND = QUIET | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # with 0, Ray refuses to join a cluster
    "PYTHONPATH": QUIET_PYTHONPATH,
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 0}',
}


class Deployment:
    def __init__(self, folder, network):
        self.network = network
        self.laptop = network.add_laptop(folder / "laptop", "10.77.0.100", QUIET)
        self.head = network.add_host(folder / "head", "10.77.0.1", HEAD)
        self.second = network.add_host(folder / "second", "10.77.0.2", SECOND)
        self.second.keep_ray_from_looking_outside(self.head)
        self.checkout = self.laptop.home / "checkout"
        self.api_key, self.hub_token = secrets.token_hex(16), f"hf_{secrets.token_hex(16)}"
        model = tiny_checkpoint(folder / "model", max_position_embeddings=4096)
        with self.laptop.entered():
            self.hub = network.enter_context(GatedHub(self.laptop.address, model, self.hub_token))
        self._copy_checkout()
        self._write_secrets()

    def ray_up(self):
        self.output = self.laptop.run("cd checkout; ray up --yes --no-config-cache configs/ray-hosts.yaml")

    def connect(self):
        script = "cd checkout; ray attach configs/ray-hosts.yaml --port-forward 8000"
        self.laptop.start(script, stdin=subprocess.PIPE)
        with self.laptop.entered():
            until(lambda: _listening(8000), "the tunnel")
            self.client = self.network.enter_context(Client("http://127.0.0.1:8000", self.api_key))

    def edit(self, name, change):
        path = self.checkout / "configs" / name
        settings = yaml.safe_load(path.read_text())
        change(settings)
        path.write_text(yaml.safe_dump(settings))

    def _copy_checkout(self):
        ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "tests", "venv")
        shutil.copytree(CHECKOUT, self.checkout, symlinks=True, ignore=ignored)
        shutil.copy(CHECKOUT / ".gitignore", self.checkout)
        for name in (".git", ".venv"):
            (self.checkout / name).mkdir()
            (self.checkout / name / "private").touch()
        (self.checkout / "removed_later.py").touch()
        self.edit("ray-hosts.yaml", self._fill_in_hosts)
        self.edit("cluster.yaml", self._fill_in_model)

    def _fill_in_hosts(self, settings):
        settings["provider"] |= {"head_ip": self.head.address, "worker_ips": [self.second.address]}
        settings["auth"]["ssh_user"] = "root"
        # There is no package index here, so the nodes borrow this Python. They keep a list of what they were sent.
        borrow = f"ln -sfn {sys.prefix} ~/.kvbaton/venv; tar -tf ~/.kvbaton/source/checkout.tar >~/installed"
        for key in ("head_setup_commands", "worker_setup_commands"):
            settings[key] = [borrow if command.endswith("node.sh install") else command for command in settings[key]]

    def _fill_in_model(self, settings):
        settings |= {"model": "tests/gated", "device": "cpu", "local_prefill": "never", "kv": {"memory": "16MiB"}}
        settings["timeouts"] |= {"silence_s": 4}

    def _write_secrets(self):
        path = self.laptop.home / ".config/kvbaton/secrets.env"
        path.parent.mkdir(parents=True)
        lines = ["# as Notepad saves it", f"HF_TOKEN={self.hub_token} ", "", f'export KVBATON_API_KEY="{self.api_key}"']
        path.write_text("\r\n".join([*lines, f"HF_ENDPOINT={self.hub.url}"]), encoding="utf-8-sig")


def _listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    if reason := why_not():
        pytest.skip(reason)
    with Network() as network:
        deployment = Deployment(tmp_path_factory.mktemp("hosts"), network)
        deployment.ray_up()
        deployment.connect()
        yield deployment


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    if reason := why_not():
        pytest.skip(reason)
    with Network() as network:
        yield Machines(tmp_path_factory.mktemp("machines"), network)
