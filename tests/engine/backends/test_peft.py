"""An adapter that PEFT saved gives the logits that PEFT does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from msgspec.structs import replace

from kvbaton.engine.model.adapters.opening import open_adapters
from kvbaton.engine.model.adapters.weights import read_adapter
from kvbaton.engine.step import StepPlan
from tests.adapters import peft_adapter
from tests.engine.harness import FLOAT32_PATHS, NATIVE, assert_matches, load, opened, oracle, prompt, row, tables
from tests.families import FAMILIES

from .test_tensor_parallel import ThreadGroup

# On loading, PEFT may add factors for routed experts that were never trained, and that change nothing.
pytestmark = pytest.mark.filterwarnings("ignore:Found missing adapter keys.*experts")

TOKENS = prompt(40)
PATTERNS = {
    "use_rslora": True,
    "lora_alpha": 3,
    "rank_pattern": {r"layers\.1\.self_attn\.[qk]_proj": 7, "v_proj": 1},
    "alpha_pattern": {"down_proj": 1, "^model.layers.0.self_attn.o_proj": 4},
}
SOME_MODULES = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 33, "lora_alpha": 99}
CASES = {family: (family, {}) for family in FAMILIES} | {
    "all-linear": ("phi3", {"target_modules": "all-linear", "init_lora_weights": "mica"}),
    "a regex": ("gemma3", {"target_modules": r".*\.(q|v|up)_proj"}),
    "patterns": ("qwen3", PATTERNS),
    "some modules": ("mistral", SOME_MODULES),
}


@pytest.fixture(scope="module")
def trained(saved, tmp_path_factory):
    """Gives a case's checkpoint, its adapter, and PEFT's logits."""

    @cache
    def train(case):
        family, settings = CASES[case]
        model, folder = saved(family), tmp_path_factory.mktemp("adapter")
        expected = peft_adapter(folder, model, TOKENS, **settings)
        unadapted = oracle(model, TOKENS, attention="eager")
        assert (expected - unadapted).norm() > 0.15 * expected.norm()  # or rounding could hide a missing adapter
        return model, open_adapters({"a": str(folder)}, opened(model).spec.tensors)["a"], expected

    return train


def adapted_plan(runner, model, adapter, rank=0, num_ranks=1):
    runner.set_adapters({adapter.digest: read_adapter(adapter, opened(model).spec.tensors, rank, num_ranks)})
    (blocks,) = tables(runner, len(TOKENS))
    return StepPlan((replace(row(TOKENS, blocks), adapter=adapter.digest),))


@pytest.mark.parametrize("path", [None, *FLOAT32_PATHS[:1]])
@pytest.mark.parametrize("case", CASES)
def test_logits(trained, case, path):
    model, adapter, expected = trained(case)
    runner = load(model, path)
    assert_matches(runner.logits(adapted_plan(runner, model, adapter)), expected, path)


@pytest.mark.parametrize("path", [None, *FLOAT32_PATHS[:1]])
@pytest.mark.parametrize("case", ["llama", "phi3", "glm4_moe", "deepseek_v3", "gemma4", "qwen3_next"])
def test_two_ranks(trained, case, path):
    model, adapter, expected = trained(case)
    barrier, shared = threading.Barrier(2), [None] * 2

    def run(rank):
        runner = load(model, path, group=ThreadGroup(rank, 2, barrier, shared))
        plan = adapted_plan(runner, model, adapter, rank, 2)
        return runner.launch(plan) if rank else runner.logits(plan)

    with ThreadPoolExecutor(2) as ranks:
        found, _ = ranks.map(run, range(2))
    assert_matches(found, expected, path)


@pytest.mark.parametrize("path", NATIVE)
def test_every_vector_path(trained, path):
    model, adapter, expected = trained("llama")
    runner = load(model, path)
    assert_matches(runner.logits(adapted_plan(runner, model, adapter)), expected, path)
