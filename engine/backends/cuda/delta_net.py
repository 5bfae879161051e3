"""A DeltaNet between its projections, in one Triton kernel, for prefill and decode alike.

A program takes one value head of one row. It keeps that head's S in registers, and goes through the row's tokens one
at a time. `states_view` has the layout of a state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..base import Recurrence
from ..recurrence import UNIT_EPS
from .inputs import Inputs

_UNIT_EPS = tl.constexpr(UNIT_EPS)


def recur(
    projections: Tensor, factors: Tensor, recurrence: Recurrence, states: Tensor, first_head: int, inputs: Inputs
) -> Tensor:
    """`first_head` is where the layer's heads begin among a sequence's states."""
    spec = recurrence.spec
    num_rows, num_blocks = inputs.states.shape
    out = torch.empty(
        len(projections), spec.num_value_heads * spec.value_dim, dtype=projections.dtype, device=states.device
    )
    _recur[num_rows, spec.num_value_heads](
        projections,
        factors,
        recurrence.conv,
        recurrence.log_rates,
        recurrence.decay_biases,
        recurrence.norm.weight,
        recurrence.norm.eps,
        out,
        states,
        states.stride(0),
        inputs.states,
        first_head,
        inputs.row_starts,
        inputs.positions,
        STATE_BLOCKS=num_blocks,
        HEADS_PER_BLOCK=states.shape[1],
        HEAD_SIZE=states.shape[2],
        KEY_HEADS=spec.num_key_heads,
        VALUE_HEADS=spec.num_value_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        TAPS=spec.conv_width,
        PADDED_KEY=triton.next_power_of_2(spec.key_dim),
        PADDED_VALUE=triton.next_power_of_2(spec.value_dim),
        PADDED_TAPS=triton.next_power_of_2(spec.conv_width),
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["first_head"])
def _recur(
    projections,
    factors,
    conv,
    log_rates,
    decay_biases,
    norm,
    eps,
    out,
    states,
    block_stride,
    state_blocks,
    first_head,
    row_starts,
    positions,
    STATE_BLOCKS: tl.constexpr,
    HEADS_PER_BLOCK: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
):
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    WIDTH: tl.constexpr = CHANNELS + VALUES  # of a token's projections
    OWN: tl.constexpr = 2 * KEY_DIM + VALUE_DIM  # the head's channels

    row, head = tl.program_id(0), tl.program_id(1)
    block = tl.load(state_blocks + row * STATE_BLOCKS + (first_head + head) // HEADS_PER_BLOCK).to(tl.int64)
    if block < 0:
        return
    state = states + block * block_stride + (first_head + head) % HEADS_PER_BLOCK * HEAD_SIZE
    first_token = tl.load(row_starts + row)
    num_tokens = tl.load(row_starts + row + 1) - first_token
    has_past = tl.load(positions + first_token) > 0
    projections += first_token.to(tl.int64) * WIDTH
    factors += first_token * 2 * VALUE_HEADS + head
    out += first_token.to(tl.int64) * VALUES + head * VALUE_DIM

    keys, values = tl.arange(0, PADDED_KEY), tl.arange(0, PADDED_VALUE)
    taps = tl.arange(0, PADDED_TAPS)[:, None]
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    cells = state + keys[:, None] * VALUE_DIM + values[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    memory = tl.load(cells, is_cell & has_past, 0.0)

    # For each of q, k and v: its channels, its earlier inputs, and which [taps, channels] are real.
    q_channels = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]
    k_channels = KEYS + q_channels
    v_channels = 2 * KEYS + head * VALUE_DIM + values[None, :]
    q_earlier = state + KEY_DIM * VALUE_DIM + keys[None, :]
    k_earlier = q_earlier + KEY_DIM
    v_earlier = state + KEY_DIM * VALUE_DIM + 2 * KEY_DIM + values[None, :]
    real_keys, real_values = (taps < TAPS) & is_key[None, :], (taps < TAPS) & is_value[None, :]
    q_taps = tl.load(conv + taps * CHANNELS + q_channels, real_keys, 0.0)
    k_taps = tl.load(conv + taps * CHANNELS + k_channels, real_keys, 0.0)
    v_taps = tl.load(conv + taps * CHANNELS + v_channels, real_values, 0.0)
    rate, decay_bias = tl.exp(tl.load(log_rates + head)), tl.load(decay_biases + head)
    norm_weight = tl.load(norm + values, is_value, 0.0)

    for token in range(num_tokens):
        window = token + 1 - TAPS + taps
        q = _inputs(projections + q_channels, q_earlier, window, real_keys, has_past, WIDTH, OWN, TAPS)
        k = _inputs(projections + k_channels, k_earlier, window, real_keys, has_past, WIDTH, OWN, TAPS)
        v = _inputs(projections + v_channels, v_earlier, window, real_values, has_past, WIDTH, OWN, TAPS)
        q, k, v = _silu(tl.sum(q * q_taps, 0)), _silu(tl.sum(k * k_taps, 0)), _silu(tl.sum(v * v_taps, 0))
        q *= tl.rsqrt((tl.sum(q * q, 0) + _UNIT_EPS) * KEY_DIM)
        k *= tl.rsqrt(tl.sum(k * k, 0) + _UNIT_EPS)
        z = tl.load(projections + token * WIDTH + CHANNELS + head * VALUE_DIM + values, is_value, 0.0).to(tl.float32)
        b = tl.load(factors + 2 * token * VALUE_HEADS).to(tl.float32)
        a = tl.load(factors + (2 * token + 1) * VALUE_HEADS).to(tl.float32) + decay_bias

        softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
        memory *= tl.exp(-rate * softplus)
        change = (v - tl.sum(k[:, None] * memory, 0)) / (1 + tl.exp(-b))
        memory += k[:, None] * change[None, :]
        found = tl.sum(q[:, None] * memory, 0)
        found *= tl.rsqrt(tl.sum(found * found, 0) / VALUE_DIM + eps)
        tl.store(out + token * VALUES + values, found * norm_weight * _silu(z), is_value)

    latest = num_tokens + 1 - TAPS + taps  # the next token's window, less that token
    kept_keys, kept_values = real_keys & (taps < TAPS - 1), real_values & (taps < TAPS - 1)
    q_latest = _inputs(projections + q_channels, q_earlier, latest, kept_keys, has_past, WIDTH, OWN, TAPS)
    k_latest = _inputs(projections + k_channels, k_earlier, latest, kept_keys, has_past, WIDTH, OWN, TAPS)
    v_latest = _inputs(projections + v_channels, v_earlier, latest, kept_values, has_past, WIDTH, OWN, TAPS)
    tl.debug_barrier()  # every thread has read the inputs that are now to be overwritten
    tl.store(q_earlier + taps * OWN, q_latest, kept_keys)
    tl.store(k_earlier + taps * OWN, k_latest, kept_keys)
    tl.store(v_earlier + taps * OWN, v_latest, kept_values)
    tl.store(cells, memory, is_cell)


@triton.jit
def _inputs(new, earlier, tokens, real, has_past, WIDTH: tl.constexpr, OWN: tl.constexpr, TAPS: tl.constexpr):
    """[tokens, channels] from before the convolution. Tokens count from the row's first, so some may be negative."""
    from_row = tl.load(new + tokens * WIDTH, real & (tokens >= 0), 0.0).to(tl.float32)
    return from_row + tl.load(earlier + (tokens + TAPS - 1) * OWN, real & (tokens < 0) & has_past, 0.0)


@triton.jit
def _silu(x):
    return x / (1 + tl.exp(-x))
