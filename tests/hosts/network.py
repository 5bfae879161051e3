"""Hosts on one machine: each has its own network, processes, /tmp and home, and no route beyond the others.

The namespaces have no names, and a host lasts only while its first process has this one's pipe to read. So nothing is
left behind, even if the tests are killed.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
HOME = "/run/home"
PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
QUIET_PYTHONPATH = f"{HOME}/quiet"
USER, USER_ID, USER_HOME = "kvbaton", 10001, "/home/kvbaton"  # the one who is not root
PATIENCE_S = 150
_UNSHARE = ["unshare", "--net", "--pid", "--mount", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
_CLONE_NEWNET = 0x40000000

# Arguments: the host's folder and name, then whatever under /tmp it must still see.
_BOOT = f"""
set -e
cd "$1"; hostname "$2"; shift 2
for file in passwd hosts nsswitch.conf resolv.conf; do [ ! -e /etc/$file ] || mount --bind etc/$file /etc/$file; done
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm
mkdir /run/sshd {HOME}; mount --bind home {HOME}
for path; do mkdir -p ".$path"; mount --bind "$path" ".$path"; done
mount --rbind tmp /tmp
ip link set lo up
echo up
read -r _
"""

# A Ray that may have several nodes finds its own address by asking the kernel for a route to 8.8.8.8.
_SITECUSTOMIZE = """
from ray._private import services
ask = services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda address=None: ask(address or "{head}:6379")
"""


def why_not():
    """Why hosts cannot be made here, or None."""
    if sys.platform != "linux" or os.geteuid():
        return "making network namespaces needs root on Linux"
    programs = ("unshare", "nsenter", "ip", "ssh", "ssh-keygen", "sshd", "rsync", "uptime")
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        return f"needs {', '.join(missing)} (Debian: util-linux iproute2 openssh-client openssh-server rsync procps)"
    script = "ip link add name br0 type bridge && ip link add type veth"
    trial = subprocess.run([*_UNSHARE, "sh", "-c", script], env={"PATH": PATH}, capture_output=True, text=True)
    return f"cannot make namespaces: {trial.stderr.strip()}" if trial.returncode else None


def until(condition, what):
    deadline_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


class Host:
    def __init__(self, folder, address, environment):
        self.folder, self.name, self.address, self.home = folder, folder.name, address, folder / "home"
        self.environment = {"HOME": HOME, "PATH": PATH} | environment
        self._children = []
        for name in ("etc", "home", "tmp"):
            (folder / name).mkdir(parents=True)
        files = {
            "passwd": f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:101:65534::/run/sshd:/bin/false\n"
            f"{USER}:*:{USER_ID}:{USER_ID}::{USER_HOME}:/bin/bash\n",
            "hosts": f"127.0.0.1 localhost\n{address} {self.name}\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "resolv.conf": "nameserver 127.0.0.1\n",
        }
        for name, text in files.items():
            (folder / "etc" / name).write_text(text)
        kept = sorted(
            {str(path) for path in (CHECKOUT, sys.prefix, sys.base_prefix) if Path(path).is_relative_to("/tmp")}
        )
        command = [*_UNSHARE, "bash", "-c", _BOOT, "boot", folder, self.name, *kept]
        self._keeper = subprocess.Popen(command, env={"PATH": PATH}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._keeper.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._keeper.pid).children()[0].pid

    def keep_ray_from_looking_outside(self, head):
        """With QUIET_PYTHONPATH, Ray asks for a route to the head instead."""
        (self.home / "quiet").mkdir()
        (self.home / "quiet/sitecustomize.py").write_text(_SITECUSTOMIZE.format(head=head.address))

    def start(self, script, **options):
        command = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--uts", "--ipc"]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        options.setdefault("env", self.environment)
        child = subprocess.Popen([*command, "bash", "-ec", f"cd; {script}"], text=True, **options)
        self._children.append(child)
        return child

    def run(self, script, status=0, **options):
        """Its output, having checked its exit status."""
        child = self.start(script, **options)
        try:
            output = child.communicate(timeout=PATIENCE_S)[0]
        except subprocess.TimeoutExpired as error:
            raise AssertionError(f"`{script}` hung on {self.name}:\n{(error.output or b'').decode()}") from None
        assert child.returncode == status, f"`{script}` on {self.name}:\n{output}"
        return output

    def processes(self):
        """Each with its command line."""
        ours = Path(f"/proc/{self.pid}/ns/net").readlink()
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == ours:
                    found[process] = " ".join(process.cmdline())
        return found

    @contextlib.contextmanager
    def entered(self):
        """Sockets and threads made in here are on this host's network, and stay there."""
        with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{self.pid}/ns/net").open() as theirs:
            _set_network(theirs)
            try:
                yield
            finally:
                _set_network(ours)

    def power_off(self):
        """The kernel kills every process of the host along with its first."""
        self._keeper.stdin.close()
        while self._children:
            with self._children.pop():  # which closes its pipes and waits
                pass
        with self._keeper:
            pass


def _set_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Network(contextlib.ExitStack):
    """The user's laptop, which is also the switch, and hosts that it can ssh to with ~/.ssh/kvbaton."""

    def add_laptop(self, folder, address, environment):
        self.laptop = laptop = Host(folder, address, environment)
        self.callback(laptop.power_off)
        laptop.run(f"ip link add name br0 up type bridge; ip address add {address}/24 dev br0")
        laptop.run("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/kvbaton")
        return laptop

    def add_host(self, folder, address, environment):
        host = Host(folder, address, environment)
        self.callback(host.power_off)
        # Only this process knows both hosts by their pids.
        pair = ["name", host.name, "netns", self.laptop.pid, "type", "veth", "peer", "name", "eth0", "netns", host.pid]
        with self.laptop.entered():
            subprocess.run(["ip", "link", "add", *map(str, pair)], env={"PATH": PATH}, check=True)
        self.mend(host)
        shutil.copy(self.laptop.home / ".ssh/kvbaton.pub", host.home / "authorized_keys")
        (host.home / ".bashrc").write_text("".join(f"export {name}='{value}'\n" for name, value in environment.items()))
        (host.home / "sshd_config").write_text(
            f"HostKey {HOME}/host_key\nAuthorizedKeysFile authorized_keys\nStrictModes no\nPidFile none\n"
        )
        host.run(f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        host.run("ssh-keygen -q -t ed25519 -N '' -f host_key; $(command -v sshd) -f ~/sshd_config -E ~/sshd.log")
        return host

    def cut(self, host):
        """Its packets vanish, and neither end is told."""
        self.laptop.run(f"ip link set dev {host.name} nomaster")

    def mend(self, host):
        self.laptop.run(f"ip link set dev {host.name} master br0 up")
