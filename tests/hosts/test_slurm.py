"""configs/slurm.sh, submitted to a real Slurm of two hosts. In order, as they share a job.

This Slurm has no cgroups and no GPUs, and the hosts share the checkout but not the user's home.
"""

import secrets

import pytest
import yaml

from .machines import AS_USER, PATIENT, TINY, give_to_user, pythonpath
from .network import CHECKOUT, HOME, PATH, USER_HOME, until
from .programs import find_program

SLURM_CONF = """
ClusterName=tests
SlurmctldHost=first(10.77.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
SlurmctldLogFile=/run/home/slurmctld.log
SlurmdLogFile=/run/home/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=first NodeAddr=10.77.0.1
NodeName=second NodeAddr=10.77.0.2
PartitionName=all Nodes=ALL Default=YES
"""
SLURM = {"SLURM_CONF": f"{HOME}/slurm.conf"}
USERS_SHELL = SLURM | {"HOME": USER_HOME, "PATH": PATH, "PYTHONPATH": pythonpath(several_nodes=True)}


class Job:
    def __init__(self, host, flags):
        self._host = host
        script = f"sbatch --parsable --output {USER_HOME}/%j.log {flags} configs/slurm.sh {USER_HOME}/config.yaml"
        self.id = self.run(script).strip()

    def run(self, command):
        return self._host.run(f"cd {CHECKOUT}; {AS_USER} {command}", env=USERS_SHELL)

    def state(self):
        return self.run(f"squeue --noheader --states all --format %T --job {self.id}").strip()

    def is_running(self):
        return self.state() in ("PENDING", "RUNNING", "COMPLETING")

    def output(self):
        return (self._host.home / f"user/{self.id}.log").read_text()


@pytest.fixture(scope="module")
def first(machines):
    """The host that has the controller, and the batch script."""
    for name in ("munged", "slurmctld", "slurmd", "sbatch"):
        find_program(name)
    key = secrets.token_bytes(128)
    for name in ("first", "second"):
        host = machines.add(name)
        (host.home / "munge.key").write_bytes(key)
        (host.home / "slurm.conf").write_text(SLURM_CONF)
        (host.home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # the other wants systemd
        config = TINY | {"server": {"host": "0.0.0.0"}, "timeouts": PATIENT}
        (host.home / "user/config.yaml").write_text(yaml.safe_dump(config))
        host.environment |= SLURM
        host.run("mount -r -t tmpfs tmpfs /sys/fs/cgroup; mkdir -p /run/munge /run/slurm/state /run/slurm/spool")
        host.run("munged --force --key-file ~/munge.key --log-file ~/munged.log --seed-file ~/munged.seed")
        host.run("slurmctld; slurmd" if name == "first" else "slurmd")
    first = machines.hosts[0]
    until(lambda: first.run("sinfo --noheader --format '%D %T'") == "2 idle\n", "Slurm's nodes")
    return first


@pytest.fixture(scope="module")
def job(machines, first):
    folder = give_to_user(first.home / "user/.config/kvbaton")
    (folder / "secrets.env").write_text("".join(f"{name}={value}\n" for name, value in machines.secrets.items()))
    job = Job(first, "--nodes 2")
    until(lambda: job.state() != "PENDING", "the job to start")
    machines.wait_until_serving(job.is_running, job.output)
    return job


def test_a_job_with_no_key_fails_and_says_why(first):
    job = Job(first, "--nodelist first")
    until(lambda: not job.is_running(), "the job to end")
    assert job.state() == "FAILED"
    assert f"set KVBATON_API_KEY in {USER_HOME}/.config/kvbaton/secrets.env" in job.output()


def test_the_job_waits_for_its_nodes_and_has_a_worker_on_each(machines, job):
    assert "2 of 2 nodes have joined" in job.output()
    nodes = sorted(worker["node"] for worker in machines.client.status()["workers"])
    assert nodes == [host.address for host in machines.hosts]


def test_it_runs_with_care(machines, job):
    (gcs,) = [process for process, line in machines.processes().items() if line.split(" ")[0].endswith("gcs_server")]
    assert gcs.environ()["RAY_AUTH_MODE"] == "token"
    shown = job.output() + job.run(f"scontrol --details show job {job.id}")
    machines.check_care(shown, more_secrets=[gcs.environ()["RAY_AUTH_TOKEN"]])


def test_scancel_drains_and_leaves_nothing(machines, job):
    machines.check_drain(lambda: job.run(f"scancel --batch --signal TERM {job.id}"))
    until(lambda: not job.is_running(), "the job to end")
    assert job.state() == "COMPLETED", job.output()
    assert not [line for line in machines.processes().values() if "ray" in line]
    assert not [folder for host in machines.hosts for folder in host.folder.glob("tmp/kvbaton-*")]
