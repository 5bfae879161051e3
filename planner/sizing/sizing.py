"""What a model's KV takes and what each technique saves, by the arithmetic that the pool itself uses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...engine import defaults
from ...engine.config import Config
from ...engine.errors import RequestError, StartError
from ...engine.kv.keys import num_blocks_for
from ...engine.kv.layout import CODE_BITS, KvLayout
from ...engine.model.spec import ModelSpec
from . import gpus
from .contexts import Context, ReadRates, longest_contexts
from .models import info_of, layout_of, weight_bytes

_EXAMPLE_RANKS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Device:
    """What one rank has."""

    name: str
    is_gpu: bool
    memory_bytes: int
    link_bytes_s: float
    read_rates: ReadRates


@dataclass(frozen=True)
class Batch:
    num_sequences: int
    num_tokens: int  # in each, prompt and output
    num_shared_tokens: int = 0


@dataclass(frozen=True)
class Variant:
    """The batch with one thing changed."""

    name: str
    batch_bytes: int  # on each device
    saved_share: float
    largest_batch: int


@dataclass(frozen=True)
class Sizes:
    """Bytes are those on each device, which is one rank's."""

    token_bytes: int
    state_bytes: int  # of one sequence's recurrent state, in whole blocks
    sequence_bytes: int
    batch_bytes: int
    weight_bytes: int
    pool_bytes: int
    num_blocks: int
    block_size: int
    largest_batch: int  # that the pool holds
    max_batch: int  # that a step takes
    handoff_ms: float  # for one sequence, if none of it overlaps with prefill
    variants: list[Variant]
    contexts: list[Context]


class _Fit(NamedTuple):
    batch_bytes: int
    largest_batch: int  # how many such sequences the pool holds


class _Change(NamedTuple):
    name: str
    layout: KvLayout
    batch: Batch


def size(spec: ModelSpec, config: Config, device: Device, batch: Batch) -> Sizes:
    """The sizes are those of a batch that shares nothing. Its shared prefix is one of the variants."""
    _check_lengths(spec, config, batch)
    layout = layout_of(spec, config)
    fit = _fit(layout, config, device, replace(batch, num_shared_tokens=0))
    variants = []
    for change in _changes(spec, config, batch):
        changed = _fit(change.layout, config, device, change.batch)
        saved_share = round(1 - changed.batch_bytes / fit.batch_bytes, 4)
        variants.append(Variant(change.name, changed.batch_bytes, saved_share, changed.largest_batch))
    num_blocks = _num_blocks(layout, config, device)
    info = info_of(layout, config, "cuda" if device.is_gpu else "cpu", num_blocks)
    sequence_bytes = fit.batch_bytes // batch.num_sequences
    return Sizes(
        token_bytes=layout.token_bytes,
        state_bytes=layout.num_state_blocks * layout.block_bytes,
        sequence_bytes=sequence_bytes,
        batch_bytes=fit.batch_bytes,
        weight_bytes=weight_bytes(layout),
        pool_bytes=num_blocks * layout.block_bytes,
        num_blocks=num_blocks,
        block_size=layout.block_size,
        largest_batch=fit.largest_batch,
        max_batch=info.max_batch,
        handoff_ms=round(sequence_bytes / device.link_bytes_s * 1000, 3),
        variants=variants,
        contexts=longest_contexts(layout, config, info, device.read_rates) if num_blocks else [],
    )


def _check_lengths(spec: ModelSpec, config: Config, batch: Batch) -> None:
    limit = config.max_model_len or spec.max_positions
    if limit > spec.max_positions:
        raise RequestError(f"max_model_len is {limit:,}, but {config.model} has only {spec.max_positions:,} positions")
    if batch.num_tokens > limit:
        raise RequestError(f"{batch.num_tokens:,} tokens exceed the limit of {config.model}, which is {limit:,}")
    if batch.num_shared_tokens >= batch.num_tokens:
        raise RequestError(f"a shared prefix must be shorter than the {batch.num_tokens:,} tokens of a sequence")


def _changes(spec: ModelSpec, config: Config, batch: Batch) -> Iterator[_Change]:
    """The layout and the batch with one thing changed at a time, in the order that they are shown."""
    layout = layout_of(spec, config)
    model = layout.shard.model
    unshared = replace(batch, num_shared_tokens=0)
    unwindowed_layers = tuple(layer.with_window(None) for layer in model.layers)
    unwindowed = _with_model(layout, replace(model, layers=unwindowed_layers))

    limit = config.max_model_len or spec.max_positions
    yield _Change(f"no paging: {limit:,} tokens reserved for each", unwindowed, replace(unshared, num_tokens=limit))

    num_shared = batch.num_shared_tokens or batch.num_tokens // 2
    yield _Change(f"a shared prefix of {num_shared:,} tokens", layout, replace(batch, num_shared_tokens=num_shared))

    example_window = batch.num_tokens // 4
    if own_window := model.window or layout.group_window:
        yield _Change(f"no window, where it has {own_window:,} tokens", unwindowed, unshared)
    elif example_window and not model.has_state:
        windowed = _with_model(layout, model.narrowed(example_window, sink_tokens=0))
        yield _Change(f"kv.window: {example_window}", windowed, unshared)

    for name, other_config in _other_configs(config):
        try:
            other_layout = layout_of(spec, other_config)
        except StartError:  # this model cannot be split or quantized so
            continue
        yield _Change(name, other_layout, unshared)


def _other_configs(config: Config) -> Iterator[tuple[str, Config]]:
    """The config with each other `kv.dtype` and `tensor_parallel`, by name."""
    for kv_dtype in ("auto", *CODE_BITS):
        if kv_dtype != config.kv.dtype:
            kv = config.kv.model_copy(update={"dtype": kv_dtype})
            yield f"kv.dtype: {kv_dtype}", config.model_copy(update={"kv": kv})
    for num_ranks in _EXAMPLE_RANKS:
        if num_ranks != config.tensor_parallel:
            yield f"tensor_parallel: {num_ranks}", config.model_copy(update={"tensor_parallel": num_ranks})


def _with_model(layout: KvLayout, model: ModelSpec) -> KvLayout:
    return replace(layout, shard=replace(layout.shard, model=model))


def _num_blocks(layout: KvLayout, config: Config, device: Device) -> int:
    if config.kv.memory:
        num_bytes = config.kv.memory
    elif device.is_gpu:
        num_bytes = gpus.pool_bytes(layout, config, device.memory_bytes)
    else:
        num_bytes = defaults.cpu_pool_bytes(layout, config, device.memory_bytes)
    if num_bytes < layout.least_pool_bytes:
        return 0
    return layout.blocks_in(num_bytes)


def _fit(layout: KvLayout, config: Config, device: Device, batch: Batch) -> _Fit:
    windows = [layout.shard.model.window] + [layout.group_window] * (layout.num_groups - 1)
    num_shared, num_own = map(sum, zip(*(_blocks_of_group(layout, window, batch) for window in windows), strict=True))
    num_own += layout.num_state_blocks
    if num_shared:  # the snapshot at its end
        num_shared += layout.num_state_blocks
    return _Fit(
        batch_bytes=(num_shared + num_own * batch.num_sequences) * layout.block_bytes,
        largest_batch=max(0, (_num_blocks(layout, config, device) - num_shared) // num_own),
    )


def _blocks_of_group(layout: KvLayout, window: int | None, batch: Batch) -> tuple[int, int]:
    """How many a sequence shares, and how many it has to itself."""
    # It holds its first `num_sink_blocks`, and those from `window_start` up to `end`.
    size = layout.block_size
    end = num_blocks_for(batch.num_tokens, size)
    window_start = max(0, batch.num_tokens - window) // size if window else 0
    num_sink_blocks = min(window_start, num_blocks_for(layout.shard.model.sink_tokens, size))

    prefix_end = batch.num_shared_tokens // size  # only whole blocks are shared
    num_shared = min(num_sink_blocks, prefix_end) + max(0, prefix_end - window_start)
    return num_shared, num_sink_blocks + end - window_start - num_shared
