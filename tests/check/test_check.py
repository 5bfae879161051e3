import json
import os
import subprocess
import sys

import pytest
import torch

from kvbaton.check import machine
from kvbaton.cli import main
from kvbaton.engine.model.decoder import Decoder
from kvbaton.engine.runtime.load import vector_paths


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sound_machine_passes_without_ray_or_a_hub(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    (tmp_path / "ray.py").write_text("raise ImportError('no Ray')")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "kvbaton", "check", "--device", device, "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    details = {check["name"]: check["detail"] for check in report["checks"] if check["passed"]}
    assert report["passed"] and len(details) == len(report["checks"]) and "torch" in report["machine"]
    links = ["shared memory", "gloo"] if device == "cpu" else ["CUDA IPC"]
    assert all(details[f"handoff, {link}"].startswith("5 blocks moved") for link in links)
    assert "GB/s" in details["rates"]


@pytest.mark.skipif(not vector_paths(), reason="needs the native kernels")
def test_wrong_kernels_and_a_crash_are_reported_and_the_rest_goes_on(monkeypatch, capsys):
    def logits(decoder, hidden, right=Decoder.logits):
        return right(decoder, hidden) * (1.5 if decoder.backend.name == "cpu (portable)" else 1)

    num_threads = torch.get_num_threads()
    monkeypatch.setattr(Decoder, "logits", logits)
    monkeypatch.setattr(machine, "handoff_checks", lambda *_: [])
    monkeypatch.setattr(machine, "measure_rates", lambda *_: 1 / 0)
    assert main(["check", "--device", "CPU"]) == 1
    torch.set_num_threads(num_threads)
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert len(failed) == 6 and "portable, 16 bits: cpu (portable) differs from the reference by 50" in failed[0]
    assert "rates: ZeroDivisionError" in failed[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named(capsys):
    assert main(["check", "--device", "cuda"]) == 1
    assert "sees no GPU" in capsys.readouterr().err
