"""Hosts on which a user who is not root runs kvbaton, and what holds however it is started there.

Nothing here turns off Ray's usage statistics or its metadata requests: the files under test must. If they did not, a
host would have no route for them, and would count the attempts.
"""

import os
import secrets
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from kvbaton import Client
from tests.checkpoints import tiny_checkpoint

from .hub import GatedHub
from .network import CHECKOUT, QUIET_PYTHONPATH, USER_HOME, USER_ID, until

AS_USER = f"setpriv --reuid={USER_ID} --regid={USER_ID} --clear-groups --no-new-privs"
TINY = {"model": "tests/gated", "device": "cpu", "kv": {"memory": "16MiB"}}
PATIENT = {"silence_s": 100, "drain_s": 100}  # the test of a drain freezes the workers
_GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 100}


class Machines:
    def __init__(self, folder, network):
        self.folder, self.network = folder, network
        self.laptop = network.add_laptop(folder / "laptop", "10.77.0.100", {})
        self.hosts = []
        self.api_key, hub_token = secrets.token_hex(16), f"hf_{secrets.token_hex(16)}"
        with self.laptop.entered():
            hub = network.enter_context(GatedHub(self.laptop.address, tiny_checkpoint(folder / "model"), hub_token))
        self.secrets = {"KVBATON_API_KEY": self.api_key, "HF_TOKEN": hub_token, "HF_ENDPOINT": hub.url}

    def add(self, name):
        """The first is the head."""
        host = self.network.add_host(self.folder / name, f"10.77.0.{len(self.hosts) + 1}", {})
        self.hosts.append(host)
        host.keep_ray_from_looking_outside(self.hosts[0])
        _make_room_for_the_user(host)
        return host

    def health(self):
        """The status of the head's /health as another machine sees it, or None."""
        try:
            with self.laptop.entered():
                return httpx.get(f"{self._url}/health", trust_env=False).status_code
        except httpx.TransportError:
            return None

    def wait_until_serving(self, is_running, output):
        until(lambda: self.health() == 200 or not is_running(), "/health")
        assert is_running(), output()
        with self.laptop.entered():
            self.client = self.network.enter_context(Client(self._url, self.api_key, retry_s=0))

    def check_care(self, output, more_secrets=()):
        """No part of the cluster is root's, shows a secret, or has tried to reach beyond the hosts."""
        shown = [output]
        for host in self.hosts:
            processes = host.processes()
            assert {process.uids().real for process, line in processes.items() if line.startswith("ray::")} == {USER_ID}
            shown += processes.values()
            shown += [log.read_text(errors="replace") for log in host.folder.glob("tmp/kvbaton-*/session_2*/logs/*.*")]
            assert _num_attempts_without_a_route(host) == 0
        for secret in (self.api_key, self.secrets["HF_TOKEN"], *more_secrets):
            assert not [text for text in shown if secret in text]

        (dashboard,) = [process for process, line in self.hosts[0].processes().items() if "dashboard.py" in line]
        assert dashboard.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        with self.laptop.entered():
            assert httpx.get(f"{self._url}/status", trust_env=False).status_code == 401

    def check_drain(self, stop):
        """A request that is under way when `stop` is called gets its whole answer."""
        expected = self.client.generate("Hello", **_GREEDY).token_ids
        num_before = self._num_requests()
        ranks = [process for process, line in self.processes().items() if line.startswith("ray::Rank")]
        for rank in ranks:
            rank.suspend()
        with ThreadPoolExecutor() as threads:
            try:
                answer = threads.submit(self.client.generate, "Hello", **_GREEDY)
                until(lambda: self._num_requests() > num_before, "the request to arrive")
                stop()
                until(lambda: self.health() == 503, "the drain to begin")
                time.sleep(1)  # for a node that would not wait for the head to show it
            finally:
                for rank in filter(lambda rank: rank.is_running(), ranks):
                    rank.resume()
            assert answer.result().token_ids == expected

    def processes(self):
        return {process: line for host in self.hosts for process, line in host.processes().items()}

    def _num_requests(self):
        return self.client.status()["totals"]["requests"]

    @property
    def _url(self):
        return f"http://{self.hosts[0].address}:8000"


def pythonpath(several_nodes):
    """The venv's kvbaton may be another checkout's."""
    return f"{QUIET_PYTHONPATH}:{CHECKOUT}" if several_nodes else str(CHECKOUT)


def give_to_user(folder):
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, USER_ID, USER_ID)
    return folder


def _make_room_for_the_user(host):
    """Give the host its own /home and /opt, with this checkout and Python in reach even if they are under /root."""
    (host.folder / "tmp").chmod(0o1777)
    give_to_user(host.folder / "home/user")
    needed = sorted({Path(path).resolve() for path in (CHECKOUT, sys.prefix, sys.base_prefix)})
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001}
    closed = {folder for folder in closed if not folder.is_relative_to("/tmp")}  # which is the host's own already
    covered = sorted(closed | {Path("/home"), Path("/opt")})
    kept = [shlex.quote(str(path)) for path in needed if any(map(path.is_relative_to, covered))]

    steps = [f"mkdir -p /run/kept{path}; mount --bind {path} /run/kept{path}" for path in kept]
    steps += [f"mount --mkdir -t tmpfs -o mode=755 tmpfs {shlex.quote(str(folder))}" for folder in covered]
    steps += [f"mount --mkdir --bind /run/kept{path} {path}" for path in kept]
    steps.append(f"mount --mkdir --bind user {USER_HOME}")
    host.run("\n".join(steps))


def _num_attempts_without_a_route(host):
    names, values = (line.split() for line in host.run("grep ^Ip: /proc/net/snmp").splitlines())
    return int(values[names.index("OutNoRoutes")])
