"""Builds one rank's runner: picks the backend, resolves every `auto`, loads the weights and sizes the pool."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor

from .. import defaults, host
from ..backends.codec import Codec
from ..backends.cuda import device
from ..backends.cuda.attention import DISAGREES
from ..backends.cuda.weight_memory import SharedWeights
from ..config import Config
from ..errors import StartError
from ..kv.slices import can_be_sliced, slice_of
from ..model.calibration import calibrate, calibration_tokens
from ..model.decoder import Decoder
from ..model.shard import Shard, as_configured
from ..model.spec import Checkpoint
from ..model.weights import WeightReader
from ..placement import Placement
from ..request import Sampling
from ..sampling import proof as sampling_proof
from ..sampling.sampler import Sampler
from ..step import BlockId, Row, RunnerInfo, SampleRequest, SequenceId, StepPlan
from . import proof, tuning
from .agreement import holds_on_all_ranks, least_of_ranks
from .fingerprint import fingerprint, kv_kind
from .runner import ModelRunner
from .selection import Selection, select_backend, vector_paths

if TYPE_CHECKING:  # it needs Triton
    from ..backends.cuda.backend import CudaBackend

__all__ = ["load_runner", "settle_gpu_memory", "vector_paths"]

_HEADROOM = 0.1  # of a GPU, beyond `kv.gpu_memory_utilization`, for what no trial shows: adapters, above all

OpenWeights = Callable[[Checkpoint, torch.dtype, int, int], WeightReader]  # the last two are the rank and their number


@dataclass(frozen=True)
class _LoadedModel:
    """All of a runner but its pool."""

    selection: Selection
    decoder: Decoder[Any, Any, Any]
    codec: Codec | None
    sampler: Sampler | None
    fingerprint: bytes
    kv_kind: bytes
    eos_ids: frozenset[int]
    samples_on_card: bool  # the same on every rank
    notices: tuple[str, ...]


def load_runner(
    checkpoint: Checkpoint,
    config: Config,
    placement: Placement,
    allocate: Callable[[int], Tensor],
    open_weights: OpenWeights = WeightReader,
    shared_weights: SharedWeights | None = None,
) -> ModelRunner:
    """`allocate` returns that many zeroed, page-aligned bytes on the device. A group's ranks must all call at once."""
    shard = _plan_shard(checkpoint, config, placement)
    with _must_fit(checkpoint):
        model = _load_proven_model(checkpoint, shard, config, placement, open_weights, shared_weights)
        if model.selection.has_gpu_kernels:
            tuning.choose_tiles(model.decoder, model.selection.layout, model.codec, config, placement)
        pool = _allocate_pool(model, config, placement, allocate)
        runner = _attach_pool(model, pool, config, placement)
        if model.selection.has_gpu_kernels:
            notices = _capture_graphs(model, runner.info, config, placement)
            runner.info = replace(runner.info, notices=runner.info.notices + notices)
    if shared_weights is not None:
        shared_weights.offer()
    return runner


def settle_gpu_memory(
    checkpoint: Checkpoint,
    runner: ModelRunner,
    config: Config,
    placement: Placement,
    shared_weights: SharedWeights | None,
) -> None:
    """Take the memory that steps need, and limit the process. Call it when all is loaded, on a group's ranks at once.

    Capturing a graph empties torch's cache. Batches that then grew would each leave a larger segment in it, whereas
    they all fit in those of the largest step.
    """
    with _must_fit(checkpoint):
        _run_largest_step(runner)
    runner.pool[0].zero_()  # that step's KV and states have overwritten each other, and unused slots must be finite
    utilization = 1.0 if config.kv.memory else min(config.kv.gpu_memory_utilization + _HEADROOM, 1.0)
    share = utilization * placement.memory_share
    device.limit_memory(share, _part_of(shared_weights, placement), _link_bytes(runner.pool, config, placement))


@contextmanager
def _must_fit(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"{checkpoint.name} and its KV pool do not fit the GPU: run fewer workers on it, raise tensor_parallel, "
            f"or adjust kv.memory, kv.gpu_memory_utilization or max_batch ({error})"
        ) from error


def _plan_shard(checkpoint: Checkpoint, config: Config, placement: Placement) -> Shard:
    if config.max_model_len is not None and config.max_model_len > checkpoint.spec.max_positions:
        raise StartError(
            f"max_model_len is {config.max_model_len}, but {checkpoint.name} has only "
            f"{checkpoint.spec.max_positions} positions"
        )
    if checkpoint.spec.has_state:
        _check_options_for_state(checkpoint, config)
    if config.kv.sparse_tokens is not None:
        _check_sparse_tokens(checkpoint, config, placement)
    group, relay = placement.group, placement.relay
    rank, num_ranks = (0, 1) if group is None else (group.rank, group.size)
    stage, num_stages = (0, 1) if relay is None else (relay.stage, relay.num_stages)
    if config.reslices and not can_be_sliced(checkpoint.spec):
        raise StartError(
            f"the pools differ in their degrees, but the KV of {checkpoint.name} cannot be sliced anew, as it has a "
            "recurrent state or layers with unequal heads: give both the same tensor_parallel and pipeline_parallel"
        )
    return Shard.of(as_configured(checkpoint.spec, config), rank, num_ranks, stage, num_stages)


def _check_options_for_state(checkpoint: Checkpoint, config: Config) -> None:
    if config.speculation.draft is not None:
        raise StartError(
            f"speculation.draft is set, but {checkpoint.name} has a recurrent state, from which a wrong draft token "
            "cannot be taken back: remove speculation"
        )
    if config.kv.window is not None:
        raise StartError(f"kv.window is set, but the recurrent state of {checkpoint.name} has no window: remove it")


def _check_sparse_tokens(checkpoint: Checkpoint, config: Config, placement: Placement) -> None:
    if checkpoint.spec.window is not None:
        raise StartError(f"kv.sparse_tokens is set, but every layer of {checkpoint.name} has a window: remove it")
    if config.batch_invariant and placement.device == "cuda":
        raise StartError("kv.sparse_tokens is set, but on a GPU it is not batch_invariant: remove either")


def _load_proven_model(
    checkpoint: Checkpoint,
    shard: Shard,
    config: Config,
    placement: Placement,
    open_weights: OpenWeights,
    shared_weights: SharedWeights | None,
) -> _LoadedModel:
    """On the best backend that is not found wrong. Blocks may differ between backends, so each loads the model anew."""
    faults: dict[str, str] = {}
    while True:
        selection = select_backend(checkpoint.name, shard, config, placement, faults, shared_weights)
        model = _load_model(checkpoint, config, placement, selection, open_weights)
        if selection.gpu_attention is None:
            return model
        wrong = proof.wrong_operations(model.decoder, selection.layout, model.codec)
        if holds_on_all_ranks(not wrong, placement):
            return model
        is_only_attention = holds_on_all_ranks(wrong.keys() <= {"attend"}, placement)
        errors = ", ".join(f"{name} by {error:.0%}" for name, error in wrong.items())
        faults[selection.gpu_attention if is_only_attention else "triton"] = f"in {errors or 'another rank'}"
        del model, selection
        if shared_weights is not None:
            shared_weights.rewind()
        gc.collect()  # the GPU may not hold the weights twice


def _load_model(
    checkpoint: Checkpoint, config: Config, placement: Placement, selection: Selection, open_weights: OpenWeights
) -> _LoadedModel:
    layout = selection.layout
    shard = layout.shard
    reader = open_weights(checkpoint, getattr(torch, layout.dtype), shard.rank, shard.num_ranks)
    max_tokens = defaults.max_batch(config, placement.device) + defaults.chunk_tokens(config, placement.device)
    decoder = Decoder(shard, reader, selection.backend, placement.relay, max_tokens)

    calibration_ids: tuple[int, ...] = ()
    codec = None
    if layout.quantized:
        calibration_ids = calibration_tokens(checkpoint)
        codec = calibrate(decoder, layout, calibration_ids, selection.torch_device)

    notices = selection.notices + (selection.shared_weights.notices if selection.shared_weights else ())
    samples_on_card = selection.has_gpu_kernels
    if samples_on_card:
        fault = sampling_proof.card_fault(checkpoint.spec.vocab_size) if shard.has_head else None
        samples_on_card = holds_on_all_ranks(fault is None, placement)
        if fault is not None:
            notices += (f"steps will be slow: tokens are sampled on the host, as {fault}",)

    # Only the leader samples. Keys are rooted in its fingerprint, so the others need not read the weights again.
    sampler = None
    weights_identity: str | int = shard.rank
    if shard.has_head:
        rows_on_card = defaults.max_batch(config, "cuda") if samples_on_card else None
        sampler = Sampler(checkpoint.tokenizer_json, checkpoint.spec.vocab_size, checkpoint.eos_ids, rows_on_card)
        weights_identity = reader.identity()
    digest = fingerprint(weights_identity, layout, selection.backend.kv_format, calibration_ids)
    kind = kv_kind(weights_identity, layout, selection.backend.kv_format)
    return _LoadedModel(selection, decoder, codec, sampler, digest, kind, checkpoint.eos_ids, samples_on_card, notices)


def _allocate_pool(
    model: _LoadedModel, config: Config, placement: Placement, allocate: Callable[[int], Tensor]
) -> Tensor:
    """[blocks, block bytes]."""
    layout = model.selection.layout
    if placement.device == "cuda":
        budget_bytes = _gpu_budget_bytes(model, config, placement)
    else:
        machine_bytes = host.memory_bytes() * placement.memory_share
        budget_bytes = config.kv.memory or defaults.cpu_pool_bytes(layout, config, machine_bytes)
    num_blocks = least_of_ranks(layout.blocks_in(budget_bytes), placement)  # one scheduler hands out the blocks of all
    pool_bytes = num_blocks * layout.block_bytes
    return allocate(pool_bytes)[:pool_bytes].view(num_blocks, -1)


def _gpu_budget_bytes(model: _LoadedModel, config: Config, placement: Placement) -> int:
    # The trial runs even if kv.memory is given, as it also compiles the kernels.
    one_block = torch.zeros(1, model.selection.layout.block_bytes, dtype=torch.uint8, device=device.DEVICE)
    trial = _attach_pool(model, one_block, config, placement)
    share = config.kv.gpu_memory_utilization * placement.memory_share
    outside_bytes = _part_of(model.selection.shared_weights, placement)
    if model.selection.has_gpu_kernels and not config.kv.memory:  # graphs hold the pool's address, so these are a trial
        outside_bytes += device.taken_beside_torch(partial(_capture, model, trial.info, _max_length(model, config)))
    spare_bytes = device.spare_bytes(partial(_run_largest_step, trial), share, outside_bytes)
    spare_bytes -= sum(_link_bytes(one_block, config, placement))
    budget_bytes = config.kv.memory or _less_sketches(spare_bytes, model, config)
    if budget_bytes <= 0:
        raise torch.OutOfMemoryError(
            f"a worker may use {share:.0%} of the GPU, and needs {-budget_bytes / 2**30:.1f} GiB more"
        )
    return budget_bytes


def _less_sketches(spare_bytes: int, model: _LoadedModel, config: Config) -> int:
    """What is left for the pool beside its blocks' sketches, and those of the longest overflow."""
    layout = model.selection.layout
    spare_bytes -= layout.blocks_for(config.max_model_len or 0) * layout.sketch_bytes
    return spare_bytes * layout.block_bytes // (layout.block_bytes + layout.sketch_bytes)


def _part_of(shared_weights: SharedWeights | None, placement: Placement) -> int:
    """The bytes that count against this worker's share of the GPU."""
    return 0 if shared_weights is None else int(shared_weights.num_bytes * placement.memory_share)


def _link_bytes(pool: Tensor, config: Config, placement: Placement) -> defaults.LinkBytes:
    return defaults.gpu_link_bytes(pool.shape[1], config, shares_gpu=placement.memory_share < 1)


def _run_largest_step(runner: ModelRunner) -> None:
    """A full batch with a whole chunk and the costliest sampling, in which every table names block 0 alone.

    The chunk is scored too, so that no graph holds the step.
    """
    sample = SampleRequest(Sampling(temperature=1.0, top_p=0.5, num_logprobs=1), 0)
    table = (BlockId(0),) * (runner.info.num_state_blocks + runner.info.num_groups * runner.info.chunk_tokens)
    single = Row(SequenceId(-1), 0, (0,), table, sample)
    chunk = Row(SequenceId(-1), 0, (0,) * runner.info.chunk_tokens, table, sample, score_ids=(0,))
    runner.launch(StepPlan((single,) * (runner.info.max_batch - 1) + (chunk,)))
    runner.collect()


def _attach_pool(model: _LoadedModel, pool: Tensor, config: Config, placement: Placement) -> ModelRunner:
    """A runner over this pool. It replaces any earlier runner of the model, as they share the backend."""
    selection = model.selection
    shard = selection.layout.shard
    num_stages = 1 if placement.relay is None else placement.relay.num_stages
    sparsity = selection.layout.sparsity
    info = RunnerInfo(
        backend=selection.backend.name,
        weights=str(shard.model.scheme or selection.layout.dtype),
        fingerprint=model.fingerprint,
        num_blocks=len(pool),
        block_size=selection.layout.block_size,
        max_batch=defaults.max_batch(config, placement.device),
        chunk_tokens=defaults.chunk_tokens(config, placement.device),
        depth=max(num_stages, 2 if model.samples_on_card else 1),
        window=shard.model.window,
        sink_tokens=shard.model.sink_tokens,
        num_groups=selection.layout.num_groups,
        group_window=selection.layout.group_window,
        num_state_blocks=selection.layout.num_state_blocks,
        turn_end_ids=model.eos_ids,
        num_shared_cores=selection.num_shared_cores,
        notices=model.notices,
        vocab_size=shard.model.vocab_size,
        chosen_share=shard.model.chosen_share,
        num_stages=num_stages,
        kv_kind=model.kv_kind,
        block_slice=slice_of(selection.layout, selection.heads_first),
        sparse_tokens=sparsity and sparsity.num_blocks * selection.layout.block_size,
    )
    selection.backend.attach(pool, model.codec)
    return ModelRunner(model.decoder, model.sampler, pool, info, placement.device == "cuda", placement.group)


def _capture_graphs(model: _LoadedModel, info: RunnerInfo, config: Config, placement: Placement) -> tuple[str, ...]:
    """They are kept only if they replay what the kernels compute without them. Returns any notice."""
    layout = model.selection.layout
    backend = cast("CudaBackend", model.selection.backend)
    max_length = min(_max_length(model, config), info.num_blocks * info.block_size)
    _capture(model, info, max_length)
    num_prompt_tokens = min(info.chunk_tokens, info.block_size - 1, max_length - 1)  # which any pool holds
    if holds_on_all_ranks(proof.replays_agree(model.decoder, layout, num_prompt_tokens), placement):
        return ()
    backend.drop_graphs()
    return (f"steps will be slow: CUDA graphs are off, as a replay {DISAGREES} the kernels that it recorded",)


def _capture(model: _LoadedModel, info: RunnerInfo, max_length: int) -> None:
    backend = cast("CudaBackend", model.selection.backend)
    backend.capture(model.decoder.forward, info.max_batch, info.chunk_tokens, max_length)


def _max_length(model: _LoadedModel, config: Config) -> int:
    return config.max_model_len or model.selection.layout.shard.model.max_positions
