"""Triton kernels for all iterations of slot attention: norms, query, attention, GRU and MLP.

A program carries its slots through every iteration, in fp32. Each slot has a row per iteration on a
*tape*, which stores what the backward pass needs; that pass fills a second tape with gradients. A weight's
gradient is then one matrix product of two ranges of columns, which needs no atomics.

The tapes also feed the products within the kernel, since registers cannot be sliced. Threads read what
other threads wrote, so a barrier stands between each such store and its load. `L` is the `Layout`.
"""

import triton
import triton.language as tl

from fg_dist.kernels.triton_attend import (
    attend,
    compute_pair_gradients,
    create_zeros,
    dot,
    get_loop_start,
    get_pair_tile,
    get_program_pointer,
    get_row_tile,
    get_slot_tile,
)


@triton.jit
def _load_slots(rows: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    at, mask = get_slot_tile(STRIDE, S)
    return tl.load(rows + at, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store_slots(rows: tl.tensor, x: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr) -> None:
    at, mask = get_slot_tile(STRIDE, S)
    tl.store(rows + at, x, mask=mask)


@triton.jit
def _load_vector(vector: tl.tensor, S: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, S.BLOCK_D)[None, :]
    return tl.load(vector + columns, mask=columns < S.D, other=0.0)


@triton.jit
def _get_column_tile(
    start: tl.tensor, BLOCK: tl.constexpr, COUNT: tl.constexpr, STRIDE: tl.constexpr, S: tl.constexpr
) -> tuple:
    """Return offsets and bounds mask (BLOCK_K, BLOCK) of the slots' columns from `start`, out of COUNT."""
    rows, columns = tl.arange(0, S.BLOCK_K)[:, None], start + tl.arange(0, BLOCK)[None, :]
    return rows * STRIDE + columns, (rows < S.G * S.K) & (columns < COUNT)


@triton.jit
def _project(
    y: tl.tensor, x: tl.tensor, STRIDE: tl.constexpr, matrix: tl.tensor, count: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Return y + x·Wᵀ, for x (K, D) on a tape, and as many rows of W (count, D) as y has columns."""
    for start in range(get_loop_start(S.BLOCK_N), S.D, S.BLOCK_N):
        at, mask = _get_column_tile(start, S.BLOCK_N, S.D, STRIDE, S)
        inputs, outputs = start + tl.arange(0, S.BLOCK_N)[:, None], tl.arange(0, S.BLOCK_D)[None, :]
        w = tl.load(matrix + outputs * S.D + inputs, mask=(inputs < S.D) & (outputs < count), other=0.0)
        y += dot(tl.load(x + at, mask=mask, other=0.0), w)
    return y


@triton.jit
def _combine(
    y: tl.tensor, x: tl.tensor, STRIDE: tl.constexpr, matrix: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Return y + x·W, for x (K, COUNT) on a tape and W (COUNT, D)."""
    for start in range(get_loop_start(S.BLOCK_N), COUNT, S.BLOCK_N):
        at, mask = _get_column_tile(start, S.BLOCK_N, COUNT, STRIDE, S)
        row_offsets, row_mask = get_row_tile(start, COUNT, S.BLOCK_N, S)
        y += dot(tl.load(x + at, mask, other=0.0), tl.load(matrix + row_offsets, row_mask, other=0.0))
    return y


@triton.jit
def _norm_forward(
    x: tl.tensor, tape: tl.tensor, scales: tl.tensor, vectors: tl.tensor, S: tl.constexpr, L: tl.constexpr
) -> None:
    """Store the standardised x and then its LayerNorm on `tape`. `vectors` has the gain and shift."""
    slots = tl.arange(0, S.BLOCK_K)
    centred = tl.where(tl.arange(0, S.BLOCK_D)[None, :] < S.D, x - tl.sum(x, axis=1)[:, None] / S.D, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, axis=1) / S.D + L.norm_eps)
    unit = centred * scale[:, None]
    tl.store(scales + 3 * slots, scale, mask=slots < S.G * S.K)
    _store_slots(tape, unit, L.width, S)
    _store_slots(tape + S.D, unit * _load_vector(vectors, S) + _load_vector(vectors + S.D, S), L.width, S)


@triton.jit
def _norm_backward(
    d_normed: tl.tensor,
    tape: tl.tensor,
    d_tape: tl.tensor,
    scales: tl.tensor,
    vectors: tl.tensor,
    S: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    slots = tl.arange(0, S.BLOCK_K)
    unit = _load_slots(tape, L.width, S)
    _store_slots(d_tape, d_normed * unit, L.d_width, S)
    _store_slots(d_tape + S.D, d_normed, L.d_width, S)
    d_unit = d_normed * _load_vector(vectors, S)
    mean = (tl.sum(d_unit, axis=1)[:, None] + unit * tl.sum(d_unit * unit, axis=1)[:, None]) / S.D
    scale = tl.load(scales + 3 * slots, mask=slots < S.G * S.K, other=0.0)
    return tl.where(tl.arange(0, S.BLOCK_D)[None, :] < S.D, (d_unit - mean) * scale[:, None], 0.0)


@triton.jit
def _add_gate_product(
    y: tl.tensor,
    tape: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    GATE: tl.constexpr,
    S: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Add the GRU's product `GATE` to y: reset, keep and new from the update, and then from the state."""
    x = tape + (L.update if GATE < 3 else L.state)
    y += _load_vector(vectors + L.gate_biases + GATE * S.D, S)
    return _project(y, x, L.width, matrices + (L.to_gates + GATE * S.D) * S.D, S.D, S)


@triton.jit
def _gru_forward(
    s: tl.tensor, tape: tl.tensor, matrices: tl.tensor, vectors: tl.tensor, S: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    zero = tl.zeros_like(s)
    _store_slots(tape + L.state, s, L.width, S)
    tl.debug_barrier()
    reset = _add_gate_product(zero, tape, matrices, vectors, 0, S, L)
    reset = tl.sigmoid(_add_gate_product(reset, tape, matrices, vectors, 3, S, L))
    from_state = _add_gate_product(zero, tape, matrices, vectors, 5, S, L)
    _store_slots(tape + L.reset, reset, L.width, S)
    _store_slots(tape + L.from_state, from_state, L.width, S)
    # tanh(x) = 2σ(2x) − 1
    new = 2 * tl.sigmoid(2 * _add_gate_product(reset * from_state, tape, matrices, vectors, 2, S, L)) - 1
    _store_slots(tape + L.new, new, L.width, S)
    keep = _add_gate_product(zero, tape, matrices, vectors, 1, S, L)
    keep = tl.sigmoid(_add_gate_product(keep, tape, matrices, vectors, 4, S, L))
    _store_slots(tape + L.keep, keep, L.width, S)
    return new + keep * (s - new)


@triton.jit
def _gru_backward(
    ds: tl.tensor, tape: tl.tensor, d_tape: tl.tensor, matrices: tl.tensor, S: tl.constexpr, L: tl.constexpr
) -> tuple:
    """Return the gradients of the previous state and of the update."""
    d_gates, to_gates = d_tape + L.gate_biases, matrices + L.to_gates * S.D
    keep, new = _load_slots(tape + L.keep, L.width, S), _load_slots(tape + L.new, L.width, S)
    d_keep = ds * (_load_slots(tape + L.state, L.width, S) - new) * keep * (1 - keep)
    _store_slots(d_gates + S.D, d_keep, L.d_width, S)
    _store_slots(d_gates + 4 * S.D, d_keep, L.d_width, S)
    d_new, reset = ds * (1 - keep) * (1 - new * new), _load_slots(tape + L.reset, L.width, S)
    _store_slots(d_gates + 2 * S.D, d_new, L.d_width, S)
    _store_slots(d_gates + 5 * S.D, d_new * reset, L.d_width, S)
    d_reset = d_new * _load_slots(tape + L.from_state, L.width, S) * reset * (1 - reset)
    _store_slots(d_gates, d_reset, L.d_width, S)
    _store_slots(d_gates + 3 * S.D, d_reset, L.d_width, S)
    tl.debug_barrier()
    ds = _combine(ds * keep, d_gates + 3 * S.D, L.d_width, to_gates + 3 * S.D * S.D, 3 * S.D, S)
    return ds, _combine(tl.zeros_like(ds), d_gates, L.d_width, to_gates, 3 * S.D, S)


@triton.jit
def _mlp_forward(
    s: tl.tensor, tape: tl.tensor, matrices: tl.tensor, vectors: tl.tensor, S: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Return s + the MLP of the second norm's result."""
    tl.debug_barrier()
    for start in range(get_loop_start(S.BLOCK_D), L.H, S.BLOCK_D):
        at, mask = _get_column_tile(start, S.BLOCK_D, L.H, L.width, S)
        units, up = start + tl.arange(0, S.BLOCK_D)[None, :], matrices + (L.to_hidden + start) * S.D
        hidden = _project(tl.zeros_like(s), tape + L.second_norm + S.D, L.width, up, L.H - start, S)
        hidden += tl.load(vectors + L.hidden_bias + units, mask=units < L.H, other=0.0)
        tl.store(tape + L.hidden + at, tl.maximum(hidden, 0.0), mask=mask)
    tl.debug_barrier()
    s += _load_vector(vectors + L.output_bias, S)
    return _combine(s, tape + L.hidden, L.width, matrices + L.from_hidden * S.D, L.H, S)


@triton.jit
def _mlp_backward(
    ds: tl.tensor, tape: tl.tensor, d_tape: tl.tensor, matrices: tl.tensor, S: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Return the gradient of the second norm's result."""
    _store_slots(d_tape + L.output_bias, ds, L.d_width, S)
    tl.debug_barrier()
    for start in range(get_loop_start(S.BLOCK_D), L.H, S.BLOCK_D):
        down = matrices + (L.from_hidden + start) * S.D
        d_hidden = _project(tl.zeros_like(ds), d_tape + L.output_bias, L.d_width, down, L.H - start, S)
        at, mask = _get_column_tile(start, S.BLOCK_D, L.H, L.width, S)
        d_offsets, _ = _get_column_tile(start, S.BLOCK_D, L.H, L.d_width, S)
        is_active = tl.load(tape + L.hidden + at, mask=mask, other=0.0) > 0
        tl.store(d_tape + L.hidden_bias + d_offsets, tl.where(is_active, d_hidden, 0.0), mask=mask)
    tl.debug_barrier()
    up = matrices + L.to_hidden * S.D
    return _combine(tl.zeros_like(ds), d_tape + L.hidden_bias, L.d_width, up, L.H, S)


@triton.jit
def _store_token_gradients(
    out: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    T: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Store Σ pairs (N, K) · rows (K, D) over the iterations in out (N, D), with a single write."""
    slot_offsets, slot_mask = get_slot_tile(STRIDE, S)
    for start in range(get_loop_start(S.BLOCK_N), S.G * S.N, S.BLOCK_N):
        token_offsets, token_mask = get_row_tile(start, S.G * S.N, S.BLOCK_N, S)
        pair_offsets, pair_mask = get_pair_tile(start, S)
        total = create_zeros(S.BLOCK_N, S.BLOCK_D)
        for t in range(T):
            pair = tl.load(_locate_iteration(t, pairs, S.N * S.K, S) + pair_offsets, pair_mask, other=0.0)
            row = tl.load(_locate_iteration(t, rows, S.K * STRIDE, S) + slot_offsets, slot_mask, other=0.0)
            total += dot(pair, row)
        tl.store(out + token_offsets, total, mask=token_mask)


@triton.jit
def _locate_iteration(t: tl.tensor, tensor: tl.tensor, PER_IMAGE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Return this program's part of iteration t, in a tensor (T, B, ...)."""
    pointer = get_program_pointer(tensor, PER_IMAGE, S)
    return pointer + (t * tl.num_programs(0)).to(tl.int64) * (S.G * PER_IMAGE)


@triton.jit
def forward(
    start: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    slots: tl.tensor,
    attention: tl.tensor,
    tapes: tl.tensor,
    statistics: tl.tensor,
    eps: float,
    T: tl.constexpr,
    S: tl.constexpr,
    L: tl.constexpr,
) -> None:
    rows = tl.arange(0, S.BLOCK_K)
    keys, values = get_program_pointer(keys, S.N * S.D, S), get_program_pointer(values, S.N * S.D, S)
    s = _load_slots(get_program_pointer(start, S.K * S.D, S), S.D, S)
    for t in tl.range(T, disable_licm=True):  # Hoisted addresses would spill.
        tape = _locate_iteration(t, tapes, S.K * L.width, S)
        scales = _locate_iteration(t, statistics, S.K * 3, S)
        _norm_forward(s, tape + L.first_norm, scales, vectors + L.first_norm, S, L)
        tl.debug_barrier()
        q = _project(tl.zeros_like(s), tape + L.first_norm + S.D, L.width, matrices, S.D, S)
        q = q.to(keys.dtype.element_ty)
        _store_slots(tape + L.query, q, L.width, S)

        u, mass = attend(q, keys, values, _locate_iteration(t, attention, S.N * S.K, S), eps, S)
        _store_slots(tape + L.update, u, L.width, S)
        tl.store(scales + 3 * rows + 2, mass, mask=rows < S.G * S.K)
        s = _gru_forward(s, tape, matrices, vectors, S, L) if L.has_gru else s + u

        _norm_forward(s, tape + L.second_norm, scales + 1, vectors + L.second_norm, S, L)
        s = _mlp_forward(s, tape, matrices, vectors, S, L)
    _store_slots(get_program_pointer(slots, S.K * S.D, S), s, S.D, S)


@triton.jit
def backward(
    keys: tl.tensor,
    values: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    attention: tl.tensor,
    tapes: tl.tensor,
    statistics: tl.tensor,
    d_slots: tl.tensor,
    d_attention: tl.tensor,
    d_start: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    d_tapes: tl.tensor,
    all_d_logits: tl.tensor,
    all_weights: tl.tensor,
    eps: float,
    T: tl.constexpr,
    S: tl.constexpr,
    L: tl.constexpr,
) -> None:
    rows = tl.arange(0, S.BLOCK_K)
    keys, values = get_program_pointer(keys, S.N * S.D, S), get_program_pointer(values, S.N * S.D, S)
    ds = _load_slots(get_program_pointer(d_slots, S.K * S.D, S), S.D, S)
    for completed_count in tl.range(T, disable_licm=True):  # Hoisted addresses would spill.
        t = T - 1 - completed_count
        tape = _locate_iteration(t, tapes, S.K * L.width, S)
        d_tape = _locate_iteration(t, d_tapes, S.K * L.d_width, S)
        scales = _locate_iteration(t, statistics, S.K * 3, S)
        d_normed = _mlp_backward(ds, tape, d_tape, matrices, S, L)
        at = L.second_norm
        ds += _norm_backward(d_normed, tape + at, d_tape + at, scales + 1, vectors + at, S, L)
        if L.has_gru:
            ds, du = _gru_backward(ds, tape, d_tape, matrices, S, L)
        else:
            du = ds
        du = du.to(keys.dtype.element_ty)
        _store_slots(d_tape + L.d_update, du, L.d_width, S)

        u_du = tl.sum(_load_slots(tape + L.update, L.width, S) * du.to(tl.float32), axis=1)
        mass = tl.load(scales + 3 * rows + 2, mask=rows < S.G * S.K, other=1.0)
        a = _locate_iteration(t, attention, S.N * S.K, S)
        da = _locate_iteration(t, d_attention, S.N * S.K, S)
        dq = tl.zeros_like(ds)
        for start in range(get_loop_start(S.BLOCK_N), S.G * S.N, S.BLOCK_N):
            token_offsets, token_mask = get_row_tile(start, S.G * S.N, S.BLOCK_N, S)
            pair_offsets, pair_mask = get_pair_tile(start, S)
            d_logits, weights = compute_pair_gradients(start, values, a, da, du, u_du, mass, eps, S)
            tl.store(_locate_iteration(t, all_d_logits, S.N * S.K, S) + pair_offsets, d_logits, pair_mask)
            tl.store(_locate_iteration(t, all_weights, S.N * S.K, S) + pair_offsets, weights, mask=pair_mask)
            dq += dot(tl.trans(d_logits), tl.load(keys + token_offsets, mask=token_mask, other=0.0))
        _store_slots(d_tape + L.d_query, dq, L.d_width, S)
        tl.debug_barrier()

        d_normed = _combine(tl.zeros_like(ds), d_tape + L.d_query, L.d_width, matrices, S.D, S)
        at = L.first_norm
        ds += _norm_backward(d_normed, tape + at, d_tape + at, scales, vectors + at, S, L)
    _store_slots(get_program_pointer(d_start, S.K * S.D, S), ds, S.D, S)
    # The last iteration's barrier covers what these two read.
    _store_token_gradients(
        get_program_pointer(d_keys, S.N * S.D, S), all_d_logits, tapes + L.query, L.width, T, S
    )
    _store_token_gradients(
        get_program_pointer(d_values, S.N * S.D, S), all_weights, d_tapes + L.d_update, L.d_width, T, S
    )
