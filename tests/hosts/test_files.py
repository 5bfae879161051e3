"""What can be checked of the cluster files with no hosts."""

import shutil
import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from kvbaton.config_file import read_config

from .network import CHECKOUT

CONFIGS = CHECKOUT / "configs"


@pytest.mark.parametrize("name", ["ray-hosts.yaml", "ray-aws.yaml"])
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
