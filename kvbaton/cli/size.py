"""`kvbaton size`: what a model's KV takes on a device, from its shape alone."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..config_file import is_config_file, read_config
from ..engine.errors import RequestError
from .config_flags import add_config_flags, read_config_flags
from .options import Commands, count, positive

if TYPE_CHECKING:
    from ..engine.config import Config
    from ..planner.sizing.sizing import Batch, Device, Sizes

_FORMAT_VERSION = 1
_CONFIG_KEYS = (
    "dtype",
    "quantization",
    "tensor_parallel",
    "pipeline_parallel",
    "max_model_len",
    "kv.dtype",
    "kv.block_size",
    "kv.memory",
    "kv.window",
    "kv.host_memory",
    "kv.disk_path",
    "kv.disk_size",
    "kv.sparse_tokens",
)
_CPU_LINK_GB_S = 10.0  # a copy within one host's memory
# The assumed rates of reading a context.
_CPU_MEMORY_GB_S = 20.0
_PCIE_GB_S = 20.0
_DISK_GB_S = 2.0


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("size", help="work out a model's KV memory, with no weights and no GPU")
    add = parser.add_argument
    add("model", help="a hub id, a folder, a YAML config, or a preset such as llama-3-8b")
    add("--device", default="cpu", help="cpu for this machine (the default), or a GPU such as h100")
    add("--memory-gib", type=positive, help="the device's memory, if it differs")
    add("--workers", type=count, help="how many share the device (default: 1 on a GPU, the config's or 2 on a CPU)")
    add("--tokens", type=count, help="in each sequence (default: 4096, or the model's limit)")
    add("--batch", type=count, default=32, help="how many sequences (default: %(default)s)")
    add("--prefix", type=count, default=0, help="the tokens that they could share (default: half)")
    add("--link-gb-s", type=positive, help="the handoff's bandwidth, in gigabytes a second (default: the device's)")
    add_config_flags(parser, _CONFIG_KEYS)
    add("--json", action="store_true", help="print JSON rather than a table")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from ..planner.sizing.models import find_spec
    from ..planner.sizing.sizing import Batch, size

    config = _config(options)
    if config.has_pools:  # batches live there
        config = config.of_pool("decode")
    device = _device(options, config)
    spec = find_spec(config.model, config.revision)
    num_tokens = options.tokens or min(4096, config.max_model_len or spec.max_positions)
    batch = Batch(options.batch, num_tokens, options.prefix)
    sizes = size(spec, config, device, batch)
    if options.json:
        setting = {"model": config.model, "device": device.name, "tokens": num_tokens, "batch": options.batch}
        estimated = _pool_is_estimated(config, device)
        print(json.dumps({"version": _FORMAT_VERSION} | setting | {"estimated": estimated} | asdict(sizes), indent=2))
    else:
        print(_describe(config, device, batch, sizes))


def _config(options: argparse.Namespace) -> "Config":
    settings = read_config_flags(options)
    if is_config_file(options.model):
        return read_config(options.model, settings)
    return read_config(None, settings | {"model": options.model})


def _device(options: argparse.Namespace, config: "Config") -> "Device":
    from ..engine.host import memory_bytes
    from ..planner.sizing.contexts import ReadRates
    from ..planner.sizing.gpus import find_gpu, link_bytes_s, memory_bytes_s
    from ..planner.sizing.sizing import Device

    is_gpu = options.device.lower() != "cpu"
    if is_gpu:
        gpu = find_gpu(options.device)
        name = gpu.name
        total_bytes = int(gpu.memory_gib * 2**30)
        link_speed = link_bytes_s(gpu)
        rates = ReadRates(memory_bytes_s(gpu), _PCIE_GB_S * 1e9, _DISK_GB_S * 1e9)
        num_ranks = options.workers or 1
    elif config.device == "cuda":
        raise RequestError(f"{options.model} is for GPUs: name one, as in --device h100")
    else:
        name = "cpu"
        total_bytes = memory_bytes()
        link_speed = _CPU_LINK_GB_S * 1e9
        rates = ReadRates(_CPU_MEMORY_GB_S * 1e9, _CPU_MEMORY_GB_S * 1e9, _DISK_GB_S * 1e9)
        num_workers = options.workers or config.written_workers or 2
        num_ranks = num_workers * config.num_ranks

    if options.memory_gib:
        total_bytes = int(options.memory_gib * 2**30)
    if options.link_gb_s:
        link_speed = options.link_gb_s * 1e9
    return Device(name, is_gpu, total_bytes // num_ranks, link_speed, rates)


def _pool_is_estimated(config: "Config", device: "Device") -> bool:
    return device.is_gpu and config.kv.memory is None


def _describe(config: "Config", device: "Device", batch: "Batch", sizes: "Sizes") -> str:
    from ..planner.report import align

    pool = f"{_bytes(sizes.pool_bytes)}, or {sizes.num_blocks:,} blocks of {sizes.block_size} tokens"
    if not sizes.num_blocks:
        pool = "no room for one"
    elif _pool_is_estimated(config, device):
        pool += " (an estimate)"
    capped = f", though max_batch is {sizes.max_batch}" if sizes.largest_batch > sizes.max_batch else ""
    of_which_state = f", of which {_bytes(sizes.state_bytes)} is recurrent state" if sizes.state_bytes else ""
    facts = {
        "KV of a token": f"{sizes.token_bytes:,} bytes",
        f"of {batch.num_tokens:,} tokens": _bytes(sizes.sequence_bytes) + of_which_state,
        f"of {batch.num_sequences:,} such sequences": _bytes(sizes.batch_bytes),
        "weights": _bytes(sizes.weight_bytes),
        "pool": pool,
        "largest batch": f"{sizes.largest_batch:,} sequences{capped}",
        "handoff of one": f"{sizes.handoff_ms:,.1f} ms at {device.link_bytes_s / 1e9:g} GB/s, before any overlap",
    }
    rows = [["with", "the batch takes", "saved", "largest batch"]]
    for variant in sizes.variants:
        saved = f"{variant.saved_share:.0%}"
        if variant.saved_share < 0:
            saved = f"{1 - variant.saved_share:.1f}x as much"
        rows.append([variant.name, _bytes(variant.batch_bytes), saved, f"{variant.largest_batch:,}"])
    each = "a decode worker" if config.has_pools else "a worker"
    if config.num_ranks > 1:
        each = f"each of {config.num_ranks} ranks" + (f" of {each}" if config.has_pools else "")
    title = f"{config.model} on {device.name}, for {each} with {_bytes(device.memory_bytes)}"
    lines = [title, "", *(f"{name:<24}{fact}" for name, fact in facts.items()), "", align(rows)]
    if sizes.contexts:
        lines += ["", align(_context_rows(config, device, sizes))]
    return "\n".join(lines)


def _context_rows(config: "Config", device: "Device", sizes: "Sizes") -> list[list[str]]:
    from ..planner.sizing.contexts import EXAMPLE_SPARSE_TOKENS

    sparse = f"kv.sparse_tokens: {config.kv.sparse_tokens or EXAMPLE_SPARSE_TOKENS}"
    rows = [["read from", "longest context", "of the tier", "a token reads it in", sparse]]
    for context in sizes.contexts:
        place = f"{context.place}, at {getattr(device.read_rates, context.place) / 1e9:,.0f} GB/s"
        taken = _bytes(context.tier_bytes) if context.tier_bytes else "-"
        times = ("-" if ms is None else f"{ms:,.1f} ms" for ms in (context.read_ms, context.sparse_read_ms))
        rows.append([place, f"{context.tokens:,}", taken, *times])
    return rows


def _bytes(number: int) -> str:
    """In the largest unit that leaves at least 1, from KiB to TiB."""
    power = min(max(1, (number.bit_length() - 1) // 10), 4)
    return f"{number / 1024**power:.4g} {'KMGT'[power - 1]}iB"
