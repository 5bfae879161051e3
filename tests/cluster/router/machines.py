"""Simulated hardware for the router's tests."""

from kvbaton.engine.config import Config
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.engine.step import RunnerInfo
from kvbaton.planner.simulator.machine import Machine
from kvbaton.planner.sizing.gpus import GPUS, estimate
from kvbaton.planner.sizing.presets import PRESETS


def config_of(**settings):
    return Config.parse({"model": "none", "kv": {"block_size": 256}} | settings)


H100 = estimate(PRESETS["llama-3-8b"], config_of(), GPUS["h100"])
# One core, on which reading the weights takes most of the default `slo.gap_ms`.
CPU = Machine(RunnerInfo("none", b"", 400, 256, max_batch=32, chunk_tokens=256), StepCost(50, 4, 20, 0.02, 5e-4), 0.1)
