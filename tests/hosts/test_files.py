"""What can be checked of the deployment files with no hosts."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from kvbaton.config_file import read_config

from .containers import read_image
from .network import CHECKOUT
from .pods import MANIFEST, read_manifest
from .programs import LINTERS, find_program

CONFIGS = CHECKOUT / "configs"


@pytest.mark.parametrize("name", ["ray-hosts.yaml", "ray-aws.yaml", "ray-aws-pools.yaml"])
def test_a_cluster_file_passes_rays_schema(name):
    cluster = prepare_config(yaml.safe_load((CONFIGS / name).read_text()))
    validate_config(cluster)
    # Where a file leaves a list of commands out, Ray's default takes its place, and installs a nightly Ray.
    assert "ray-wheels" not in str(cluster)
    assert read_config(CONFIGS / cluster["head_start_ray_commands"][-1].split()[-1]).timeouts.start_s >= 600


def test_a_bad_line_of_secrets_is_named_and_not_shown(tmp_path):
    (tmp_path / ".kvbaton").mkdir()
    (tmp_path / ".kvbaton/secrets.env").write_text("# the token\nHF_TOKEN: hf_private\n")
    command = [shutil.which("bash"), CONFIGS / "node.sh", "serve", "cluster.yaml"]
    result = subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stdout + result.stderr == "kvbaton: line 2 of secrets.env should be NAME=value\n"


def _output_of(command, status=0, **options):
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_scripts_pass_shellcheck():
    _output_of([find_program("shellcheck"), "--external-sources", *CONFIGS.glob("*.sh"), ".ci/run"])


def test_the_dockerfile_passes_hadolint():
    _output_of([find_program("hadolint"), "--failure-threshold", "style", "Dockerfile"])


def test_the_build_is_given_every_part_and_every_file_that_it_copies():
    let_in = {line[1:] for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    parts = {path.name for path in (CHECKOUT / "kvbaton").iterdir() if path.is_symlink()}
    copied = {source for *sources, _ in read_image("cpu").copies for source in sources}
    assert parts | copied <= let_in
    assert all((CHECKOUT / name).exists() for name in let_in)


def test_the_manifest_fits_kubernetes_models():
    python = find_program(f"{LINTERS}/python")
    command = [python, "-P", Path(__file__).with_name("check_manifest.py")]
    manifest = MANIFEST.read_text()
    assert _output_of(command, input=manifest).split() == list(read_manifest())
    misspelt = manifest.replace("failureThreshold", "failureTreshold")
    assert "failureTreshold" in _output_of(command, status=1, input=misspelt)


def test_the_manifests_parts_agree(tmp_path):
    manifest = read_manifest()
    (tmp_path / "config.yaml").write_text(manifest["ConfigMap"]["data"]["config.yaml"])
    config = read_config(tmp_path / "config.yaml")
    cluster = manifest["RayCluster"]
    (workers,) = cluster["spec"]["workerGroupSpecs"]
    head_pod, worker_pod = cluster["spec"]["headGroupSpec"]["template"]["spec"], workers["template"]["spec"]

    num_gpus = workers["replicas"] * int(worker_pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert config.written_workers * config.num_ranks == num_gpus
    for pod in (head_pod, worker_pod):
        assert pod["terminationGracePeriodSeconds"] >= config.timeouts.drain_s + 30
        assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == read_image("cuda").user
    startup = head_pod["containers"][0]["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > config.timeouts.start_s
    claims = [volume["persistentVolumeClaim"] for volume in head_pod["volumes"] if "persistentVolumeClaim" in volume]
    assert claims == [{"claimName": manifest["PersistentVolumeClaim"]["metadata"]["name"]}]

    ours = {"ray.io/cluster": cluster["metadata"]["name"]}
    assert manifest["Service"]["spec"]["selector"] == ours | {"ray.io/node-type": "head"}
    policy = manifest["NetworkPolicy"]["spec"]
    assert policy["podSelector"] == {"matchLabels": ours}
    assert policy["ingress"] == [{"from": [{"podSelector": {"matchLabels": ours}}]}, {"ports": [{"port": "http"}]}]
