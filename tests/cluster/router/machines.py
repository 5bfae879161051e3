"""Simulated hardware for the router's tests."""

from kvbaton.engine.config import Config
from kvbaton.planner.sizing.gpus import GPUS, estimate
from kvbaton.planner.sizing.models import PRESETS


def config_of(**settings):
    return Config.parse({"model": "none", "kv": {"block_size": 256}} | settings)


H100 = estimate(PRESETS["llama-3-8b"], config_of(), GPUS["h100"])
