"""Quantized checkpoints that other libraries wrote, against the weights that those libraries dequantize."""

import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from kvbaton.engine.backends.coded import Coded, widened
from kvbaton.engine.errors import StartError
from kvbaton.engine.model.adapters.opening import open_adapters
from kvbaton.engine.model.adapters.weights import read_adapter
from kvbaton.engine.model.checkpoint import open_checkpoint, read_config
from kvbaton.engine.model.files import ModelFiles
from kvbaton.engine.model.formats import Format, Scheme
from kvbaton.engine.model.weights import WeightReader
from kvbaton.engine.step import StepPlan
from tests.adapters import peft_adapter
from tests.engine.backends.test_tensor_parallel import ThreadGroup
from tests.engine.harness import BACKENDS, assert_matches, load, logits, opened, oracle, prompt, row, shard, tables
from tests.engine.model.test_checkpoint import edit_weights
from tests.quantized.cases import CASES

TOKENS = prompt(40)
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"
every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def written(tmp_path_factory, pytestconfig):
    """Has a folder for each case, which must not be changed."""
    folder = tmp_path_factory.mktemp("schemes")
    command = [sys.executable, "-m", "tests.quantized", folder]
    writer = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert writer.returncode == 0, writer.stderr
    return folder


@pytest.fixture
def copied(written, tmp_path):
    return lambda case: shutil.copytree(written / case / "quantized", tmp_path / case)


@cache
def expected(folder):
    return oracle(folder / "widened", TOKENS, attention="eager")


def read_all(folder, rank=0, num_ranks=1):
    """Everything in the table, by its layer and key."""
    checkpoint = opened(folder)
    reader = WeightReader(checkpoint, torch.float32, rank, num_ranks)
    table = checkpoint.spec.tensors
    found = {}
    for layer, tensors in enumerate((table.outer, *table.layers), start=-1):
        for key, tensor in tensors.items():
            if layer >= 0 or tensor.name in reader:
                found[layer, key] = tensor, reader.read_matrix(tensor)
    return found


def assert_same_weights(found, wanted):
    """A float32 scale loses its last eight bits."""
    assert found.keys() == wanted.keys()
    for key, (_, data) in found.items():
        torch.testing.assert_close(widened(data, torch.float32), wanted[key][1], rtol=2e-5, atol=0, msg=str(key))


def errors_of(found, wanted):
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)


@cache
def rounding_error(folder):
    """What transformers itself loses if it rounds its products' inputs as the native kernels do, to eight bits."""

    def round_inputs(module, inputs):
        if not isinstance(module, torch.nn.Linear):
            return None
        (x,) = inputs
        chunks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
        steps = chunks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
        return ((chunks / steps).round() * steps).flatten(-2)[..., : x.shape[-1]]

    wanted = expected(folder)
    with torch.nn.modules.module.register_module_forward_pre_hook(round_inputs):
        return errors_of(oracle(folder / "widened", TOKENS, attention="eager"), wanted).median()


def assert_right(found, wanted, path, folder):
    """Rounding can also turn a close choice between two experts, so the worst positions are left out."""
    if path is None:
        assert_matches(found, wanted, path)
    tolerance = max(0.04, 2 * rounding_error(folder))
    errors = errors_of(found, wanted)
    assert errors.median() < tolerance
    assert errors.quantile(0.8) < 2 * tolerance


def logits_of_ranks(folder, path, num_ranks, adapter=None):
    table = opened(folder).spec.tensors
    barrier, shared = threading.Barrier(num_ranks), [None] * num_ranks

    def run(rank):
        runner = load(folder, path, group=ThreadGroup(rank, num_ranks, barrier, shared) if num_ranks > 1 else None)
        only_row = row(TOKENS, *tables(runner, len(TOKENS)))
        if adapter is not None:
            runner.set_adapters({adapter.digest: read_adapter(adapter, table, rank, num_ranks)})
            only_row = replace(only_row, adapter=adapter.digest)
        plan = StepPlan((only_row,))
        return runner.launch(plan) if rank else runner.logits(plan)

    with ThreadPoolExecutor(num_ranks) as ranks:
        found, *_ = ranks.map(run, range(num_ranks))
    return found


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@every_case
@pytest.mark.parametrize("num_ranks", [1, 2, 6])
def test_each_rank_reads_the_librarys_weights_and_keeps_them_quantized(written, case, num_ranks):
    assert opened(written / case / "quantized").spec.scheme.format == CASES[case].format
    for rank in range(num_ranks):
        found = read_all(written / case / "quantized", rank, num_ranks)
        assert_same_weights(found, read_all(written / case / "widened", rank, num_ranks))
        for tensor, data in found.values():
            is_quantized = len(tensor.shape) == 2 and not re.search(CASES[case].kept, tensor.name)
            assert isinstance(data, Coded) == is_quantized, tensor.name


@every_case
@pytest.mark.parametrize("path", BACKENDS)
def test_logits(written, case, path):
    assert_right(
        logits(load(written / case / "quantized", path), TOKENS, chunk=37),
        expected(written / case),
        path,
        written / case,
    )


@every_case
@pytest.mark.parametrize("path", BACKENDS[:2])
def test_two_ranks(written, case, path):
    assert_right(logits_of_ranks(written / case / "quantized", path, 2), expected(written / case), path, written / case)


@pytest.mark.parametrize("case", ["awq-fused", "gptq-ordered", "mixed", "w8a8-hybrid", "fp8-blocks-latent", "mxfp4"])
def test_an_adapter_on_top(written, tmp_path, case):
    folder = written / case / "quantized"
    wanted = peft_adapter(tmp_path, written / case / "widened", TOKENS)
    assert (wanted - expected(written / case)).norm() > 0.15 * wanted.norm()  # or rounding could hide a missing adapter
    adapter = open_adapters({"mine": str(tmp_path)}, opened(folder).spec.tensors)["mine"]
    for path in BACKENDS[:2]:
        for num_ranks in (1, 2):
            assert_right(logits_of_ranks(folder, path, num_ranks, adapter), wanted, path, written / case)


@pytest.mark.parametrize("case", ["awq-experts", "mxfp4"])
def test_a_modules_tensors_may_lie_in_different_files(written, copied, case):
    assert_same_weights(read_all(shard(copied(case))), read_all(written / case / "widened"))


@pytest.mark.parametrize("case", ["gptq-8-bits", "fp8-dynamic", "mxfp4"])
def test_what_has_been_read_is_apart_from_the_files(written, copied, case):
    file = copied(case) / "model.safetensors"
    found = read_all(file.parent)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_same_weights(found, read_all(written / case / "widened"))


def test_experts_of_which_one_is_unquantized_are_widened(written, copied):
    module = "model.layers.0.block_sparse_moe.experts.3.w2"
    wanted = read_all(written / "awq-experts" / "widened")

    def widen(weights):
        for part in ("qweight", "qzeros", "scales"):
            del weights[f"{module}.{part}"]
        weights[f"{module}.weight"] = wanted[0, "experts.down_proj.weight"][1][3].clone()

    folder = copied("awq-experts")
    edit_weights(folder, widen)
    assert_same_weights(read_all(folder), wanted)


def test_an_expert_whose_inputs_are_in_order_stacks_with_the_others(copied):
    folder = copied("gptq-v2-ordered-experts")
    name = f"{EXPERTS}.2.down_proj.g_idx"
    edit_weights(folder, lambda weights: weights.update({name: weights[name].sort().values}))
    tensor = opened(folder).spec.tensors.layers[0]["experts.down_proj.weight"]
    reader = WeightReader(opened(folder), torch.float32, 0, 2)
    experts = reader.read_matrix(tensor)
    assert isinstance(experts, Coded)
    assert torch.equal(experts.widened(torch.float32), reader.read(tensor))


def test_a_version_1_zero_point_of_0_borrows_from_its_neighbour(copied, tmp_path):
    """As GPTQModel converts version 2 into version 1."""
    second = copied("gptq-v2")
    edit_weights(second, lambda weights: weights[f"{DOWN}.qzeros"].bitwise_and_(0x0FF00F0F))
    first = shutil.copytree(second, tmp_path / "first")

    def subtract(weights):
        for name in [name for name in weights if name.endswith("qzeros")]:
            weights[name] -= 0x11111111

    edit_weights(first, subtract)
    edit_config(first, lambda config: config["quantization_config"].pop("checkpoint_format"))
    found, wanted = (read_all(folder)[0, "down_proj.weight"][1] for folder in (first, second))
    assert torch.equal(found.groups, wanted.groups)


@pytest.mark.parametrize(
    ("case", "name", "tensor"),
    [
        ("fp8-static", "model.layers.0.self_attn.k_scale", torch.ones(1)),
        ("fp8-static", f"{DOWN}.weight_zero_point", torch.zeros(1, dtype=torch.float8_e4m3fn)),
        ("fp8-blocks", f"{DOWN}.activation_scale", torch.ones(())),
        ("w8a8-asymmetric", f"{DOWN}.input_zero_point", torch.ones(1, dtype=torch.int8)),
        ("mixed", f"{DOWN}.weight_zero_point", torch.zeros(192, 5, dtype=torch.int8)),
    ],
)
def test_a_tensor_that_changes_no_weight(written, copied, case, name, tensor):
    folder = copied(case)
    edit_weights(folder, lambda weights: weights.update({name: tensor}))
    assert_same_weights(read_all(folder), read_all(written / case / "widened"))


def test_fp8_scales_under_their_other_name(written, copied):
    def rename(weights):
        for name in [name for name in weights if name.endswith("_scale_inv")]:
            weights[name.removesuffix("_inv")] = weights.pop(name).squeeze()

    folder = copied("fp8-tensors")
    edit_weights(folder, rename)
    assert_same_weights(read_all(folder), read_all(written / "fp8-tensors" / "widened"))


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("awq", f"{DOWN}.qweight", lambda old: old.T, r"NAME has the shape \(24, 160\).*\(160, 24\)"),
        ("awq", f"{DOWN}.qweight", lambda old: old.long(), "NAME is torch.int64"),
        ("awq", f"{DOWN}.qweight", None, "lack NAME"),
        ("awq", f"{DOWN}.qzeros", lambda old: old[1:], "NAME has the shape"),
        ("awq", f"{DOWN}.scales", lambda old: old.flatten(), "NAME has the shape"),
        ("awq", f"{DOWN}.scales", lambda old: old.to(torch.uint8), "NAME is torch.uint8"),
        ("awq", f"{DOWN}.g_idx", lambda _: torch.zeros(160), "have NAME, for which"),
        ("awq", "model.norm.scales", lambda _: torch.ones(192), "have NAME, for which"),
        ("gptq", f"{DOWN}.qweight", lambda old: old.repeat(2, 1), "NAME has the shape"),
        ("gptq", f"{DOWN}.g_idx", lambda old: old + 1, "NAME names the group 3"),
        ("gptq", f"{DOWN}.g_idx", lambda old: old - 1, "NAME names the group -1"),
        ("gptq", f"{DOWN}.g_idx", lambda old: old[1:], "NAME has the shape"),
        ("gptq", f"{DOWN}.bias", lambda old: old + 1, "have NAME, for which"),
        ("gptq-ordered", f"{DOWN}.g_idx", None, "lack NAME"),
        ("w4a16-ordered", f"{DOWN}.weight_g_idx", None, "lack NAME"),
        ("w8a16", f"{DOWN}.weight_zero_point", None, "lack NAME"),
        ("w8a16", f"{DOWN}.weight_zero_point", lambda old: old[1:], "NAME has the shape"),
        ("w8a16", f"{DOWN}.weight_shape", lambda old: old - 1, r"NAME is \(191, 159\)"),
        ("w8a16", f"{DOWN}.weight_scale", lambda old: old[:, 1:], "NAME has 4 groups for 160 inputs.*groups of 32"),
        ("w8a8-asymmetric", f"{DOWN}.weight_zero_point", lambda old: old.repeat(1, 2), "NAME has 2 groups"),
        ("w4a8", f"{DOWN}.weight", lambda old: old * 2, "NAME has values outside int4"),
        ("fp8-dynamic", f"{DOWN}.weight_zero_point", lambda _: torch.ones(192, 1), "NAME is not 0"),
        ("fp8-dynamic", f"{DOWN}.weight_scale", lambda old: old[None], "NAME has the shape"),
        ("fp8-blocks", f"{DOWN}.weight", lambda old: old.to(torch.float8_e5m2), "NAME is torch.float8_e5m2"),
        ("fp8-blocks", f"{DOWN}.weight_scale_inv", lambda old: old.repeat(2, 1), "NAME has 4 groups for 192 outputs"),
        ("fp8-blocks", f"{DOWN}.weight_scale_inv", None, "down_proj.weight is torch.float8_e4m3fn.*no scales"),
        ("mxfp4", f"{EXPERTS}.down_proj_blocks", lambda old: old[1:], "NAME has the shape .* 7 experts"),
        ("mxfp4", f"{EXPERTS}.down_proj_scales", lambda old: old.mT, "NAME has the shape"),
    ],
)
def test_a_wrong_tensor_is_named(copied, case, name, change, message):
    def spoil(weights):
        old = weights.pop(name, None)
        if change is not None:
            weights[name] = change(old).contiguous()

    folder = copied(case)
    edit_weights(folder, spoil)
    with pytest.raises(StartError, match=message.replace("NAME", name)):
        read_all(folder)


def test_only_mxfp4_stands_for_transposed_experts(saved, tmp_path):
    folder = shutil.copytree(saved("gpt_oss"), tmp_path / "model")
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    edit_weights(folder, lambda weights: weights.update({f"{EXPERTS}.down_proj_scale_inv": torch.ones(7, 1, 1)}))
    with pytest.raises(StartError, match=f"{EXPERTS}.down_proj is stored transposed"):
        read_all(folder)


def awq(**settings):
    return {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"} | settings


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | settings


def compressed(format="pack-quantized", weights=None, **settings):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | (weights or {})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | settings


def scheme_of(folder):
    return read_config(ModelFiles.resolve(str(folder), None))[1].scheme


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        (awq(), Scheme("awq", Format.INT4, (128,))),
        (gptq(bits=8, group_size=-1), Scheme("gptq", Format.INT8)),
        (gptq(format="gptq_v2", desc_act=True), Scheme("gptq_v2", Format.INT4, (128,), activation_order=True)),
        (gptq(dynamic={"-:.*gate": {}, "+:.*up": {"bits": 8}}), Scheme("gptq", Format.INT4, (128,), (Format.INT8,))),
        ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 128]}, Scheme("fp8", Format.FP8, (128, 64))),
        (compressed(sparsity_config={"format": "dense"}), Scheme("compressed-tensors", Format.INT4, (128,))),
        (compressed("dense", config_groups={}, kv_cache_scheme={"num_bits": 8, "type": "float"}), None),
    ],
)
def test_the_scheme_of_a_config(saved, tmp_path, settings, scheme):
    shutil.copy(saved("llama") / "config.json", tmp_path)
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    assert scheme_of(tmp_path) == scheme


@pytest.mark.parametrize(
    "place",
    [
        lambda config: config["text_config"].update(quantization_config=compressed()),
        lambda config: config.update(compression_config=compressed()),
    ],
    ids=["in the text model", "under an older key"],
)
def test_the_other_places_for_the_settings(saved, tmp_path, place):
    shutil.copy(saved("gemma3") / "config.json", tmp_path)
    edit_config(tmp_path, place)
    assert scheme_of(tmp_path) == Scheme("compressed-tensors", Format.INT4, (128,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantized weights \(bitsandbytes\).*awq, compressed-tensors"),
        ({"bits": 4, "group_size": 64}, r"quantized weights \(unnamed\)"),
        (awq(bits=8), "8-bit AWQ"),
        (awq(version="gemv_fast"), "version gemv_fast"),
        (awq(version="marlin"), "version marlin"),
        (awq(backend="llm-awq"), "version llm-awq"),
        (awq(group_size="large"), "not valid.*group_size"),
        (gptq(bits=3), "3-bit GPTQ"),
        (gptq(dynamic={".*up_proj": {"bits": 2}}), "2-bit GPTQ"),
        (gptq(checkpoint_format="bitblas"), "bitblas format"),
        (gptq(is_marlin_format=True), "marlin format"),
        (gptq(pack_dtype="int16"), "packed into int16"),
        (gptq(rotation="hadamard"), "`rotation`"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 weights in e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4 experts"),
        (compressed("nvfp4-pack-quantized"), "nvfp4-pack-quantized format"),
        (compressed("marlin-24"), "marlin-24 format"),
        (compressed("dense"), "dense format"),
        (compressed(weights={"num_bits": 3}), "3-bit int"),
        (compressed("float-quantized", {"type": "float"}), "4-bit float"),
        (compressed("float-quantized", {"type": "float", "num_bits": 8, "symmetric": False}), "asymmetric fp8"),
        (compressed(weights={"strategy": "tensor_group"}), "strategy tensor_group"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
    ],
)
def test_refused_by_name(saved, tmp_path, settings, message):
    shutil.copy(saved("llama") / "config.json", tmp_path)
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    with pytest.raises(StartError, match=message):
        open_checkpoint(str(tmp_path))
