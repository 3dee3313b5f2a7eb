"""Triton kernels for `reference.attend`, from parts that `triton_iterate` shares.

A program takes the slots of G images, and iterates over tiles of their tokens. The softmax runs over
slots, so a tile's attention needs no other tile, and one pass gives logits, softmax, column sums and
weighted values. There are no atomics, so results repeat exactly. `S` is the problem's `LaunchConfig`.
"""

import triton
import triton.language as tl

# eps = 1e-8 is zero in fp16. Weights are at most 1, and this power of two keeps both ends in range.
WEIGHT_SCALE = tl.constexpr(32768.0)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a = a.to(b.dtype)
    if INTERPRETED:  # The interpreter multiplies bf16 wrongly. A GPU, too, adds up the products in fp32.
        a, b = a.to(tl.float32), b.to(tl.float32)
    # Affects fp32 inputs only, which would otherwise be rounded to TF32.
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def compute_pair_products(tokens: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Return tokens (N, D) · slots (K, D)ᵀ."""
    if tokens.dtype == tl.float32:
        products = dot(tokens, tl.trans(slots))
    else:  # On tensor cores every warp holds the whole left operand, and the tokens would spill.
        products = tl.trans(dot(slots, tl.trans(tokens)))
    return products


@triton.jit
def create_zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    # Triton 3.6 cannot put the plain integers of a `LaunchConfig` into a tuple.
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def get_loop_start(STEP: tl.constexpr) -> tl.tensor:
    """Return a zero that is opaque to the assembler, which would otherwise unroll loops and spill."""
    return 0 if INTERPRETED else tl.program_id(1) * STEP  # Triton 3.6 interprets only constant bounds.


@triton.jit
def get_program_pointer(tensor: tl.tensor, PER_IMAGE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Return the start of this program's images."""
    return tensor + tl.program_id(0).to(tl.int64) * (S.G * PER_IMAGE)


@triton.jit
def get_slot_tile(STRIDE: tl.constexpr, S: tl.constexpr) -> tuple:
    """Return offsets and bounds mask (BLOCK_K, BLOCK_D) of the slots, in rows that lie STRIDE apart."""
    rows, columns = tl.arange(0, S.BLOCK_K)[:, None], tl.arange(0, S.BLOCK_D)[None, :]
    return rows * STRIDE + columns, (rows < S.G * S.K) & (columns < S.D)


@triton.jit
def get_row_tile(start: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr, S: tl.constexpr) -> tuple:
    """Return offsets and mask (BLOCK, BLOCK_D) for the rows from `start` of a matrix (COUNT, D)."""
    rows, columns = start + tl.arange(0, BLOCK)[:, None], tl.arange(0, S.BLOCK_D)[None, :]
    return rows * S.D + columns, (rows < COUNT) & (columns < S.D)


@triton.jit
def get_pair_tile(start: tl.tensor, S: tl.constexpr) -> tuple:
    """Return attention offsets (BLOCK_N, BLOCK_K), and a mask pairing tokens with their image's slots."""
    tokens, slots = start + tl.arange(0, S.BLOCK_N)[:, None], tl.arange(0, S.BLOCK_K)[None, :]
    return tokens * S.K + slots % S.K, (tokens < S.G * S.N) & (tokens // S.N == slots // S.K)


@triton.jit
def attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, attention: tl.tensor, eps: float, S: tl.constexpr
) -> tuple:
    """Store the attention, and return each slot's update and mass."""
    total = create_zeros(S.BLOCK_K, S.BLOCK_D)
    mass = tl.where(tl.arange(0, S.BLOCK_K) < S.G * S.K, 0.0, 1.0)
    for start in range(get_loop_start(S.BLOCK_N), S.G * S.N, S.BLOCK_N):
        token_offsets, token_mask = get_row_tile(start, S.G * S.N, S.BLOCK_N, S)
        pair_offsets, pair_mask = get_pair_tile(start, S)

        k = tl.load(keys + token_offsets, mask=token_mask, other=0.0)
        logits = tl.where(pair_mask, compute_pair_products(k, q) * S.D**-0.5, -1e30)
        a = tl.exp(logits - tl.max(logits, axis=1)[:, None])
        a = a / tl.sum(a, axis=1)[:, None]
        tl.store(attention + pair_offsets, a, mask=pair_mask)

        weights = tl.where(pair_mask, a + eps, 0.0)
        mass += tl.sum(weights, axis=0)
        v = tl.load(values + token_offsets, mask=token_mask, other=0.0)
        total += dot(tl.trans(weights * WEIGHT_SCALE), v)
    return total / (mass * WEIGHT_SCALE)[:, None], mass


@triton.jit
def compute_pair_gradients(
    start: tl.tensor,
    values: tl.tensor,
    attention: tl.tensor,
    d_attention: tl.tensor,
    du: tl.tensor,
    u_du: tl.tensor,
    mass: tl.tensor,
    eps: float,
    S: tl.constexpr,
) -> tuple:
    """Return the logits' gradient and the averaging weights of the values, for a tile of tokens."""
    token_offsets, token_mask = get_row_tile(start, S.G * S.N, S.BLOCK_N, S)
    pair_offsets, pair_mask = get_pair_tile(start, S)
    a = tl.load(attention + pair_offsets, mask=pair_mask, other=0.0)
    v = tl.load(values + token_offsets, mask=token_mask, other=0.0)
    # u = Σ (a + eps) v / mass, so ∂u/∂a = (v − u) / mass. An empty slot's mass is tiny: divide in fp32.
    da = (compute_pair_products(v, du) - u_du[None, :]) / mass[None, :]
    da += tl.load(d_attention + pair_offsets, mask=pair_mask, other=0.0)
    d_logits = a * (da - tl.sum(a * da, axis=1)[:, None]) * S.D**-0.5
    return d_logits, tl.where(pair_mask, (a + eps) / mass[None, :], 0.0)


@triton.jit
def forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    updates: tl.tensor,
    attention: tl.tensor,
    masses: tl.tensor,
    eps: float,
    S: tl.constexpr,
) -> None:
    slots = tl.arange(0, S.BLOCK_K)
    slot_offsets, slot_mask = get_slot_tile(S.D, S)
    keys, values = get_program_pointer(keys, S.N * S.D, S), get_program_pointer(values, S.N * S.D, S)
    q = tl.load(get_program_pointer(queries, S.K * S.D, S) + slot_offsets, mask=slot_mask, other=0.0)
    u, mass = attend(q, keys, values, get_program_pointer(attention, S.N * S.K, S), eps, S)
    tl.store(get_program_pointer(updates, S.K * S.D, S) + slot_offsets, u, mask=slot_mask)
    tl.store(get_program_pointer(masses, S.K, S) + slots, mass, mask=slots < S.G * S.K)


@triton.jit
def backward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    updates: tl.tensor,
    attention: tl.tensor,
    masses: tl.tensor,
    d_updates: tl.tensor,
    d_attention: tl.tensor,
    d_queries: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    eps: float,
    S: tl.constexpr,
) -> None:
    slots = tl.arange(0, S.BLOCK_K)
    slot_offsets, slot_mask = get_slot_tile(S.D, S)
    keys, d_keys = get_program_pointer(keys, S.N * S.D, S), get_program_pointer(d_keys, S.N * S.D, S)
    values, d_values = get_program_pointer(values, S.N * S.D, S), get_program_pointer(d_values, S.N * S.D, S)
    attention = get_program_pointer(attention, S.N * S.K, S)
    d_attention = get_program_pointer(d_attention, S.N * S.K, S)
    q = tl.load(get_program_pointer(queries, S.K * S.D, S) + slot_offsets, mask=slot_mask, other=0.0)
    du = tl.load(get_program_pointer(d_updates, S.K * S.D, S) + slot_offsets, mask=slot_mask, other=0.0)
    u = tl.load(get_program_pointer(updates, S.K * S.D, S) + slot_offsets, mask=slot_mask, other=0.0)
    mass = tl.load(get_program_pointer(masses, S.K, S) + slots, mask=slots < S.G * S.K, other=1.0)
    u_du = tl.sum(u.to(tl.float32) * du.to(tl.float32), axis=1)
    dq = create_zeros(S.BLOCK_K, S.BLOCK_D)

    for start in range(get_loop_start(S.BLOCK_N), S.G * S.N, S.BLOCK_N):
        token_offsets, token_mask = get_row_tile(start, S.G * S.N, S.BLOCK_N, S)
        d_logits, weights = compute_pair_gradients(
            start, values, attention, d_attention, du, u_du, mass, eps, S
        )
        tl.store(d_values + token_offsets, dot(weights, du), mask=token_mask)
        tl.store(d_keys + token_offsets, dot(d_logits, q), mask=token_mask)
        dq += dot(tl.trans(d_logits), tl.load(keys + token_offsets, mask=token_mask, other=0.0))

    tl.store(get_program_pointer(d_queries, S.K * S.D, S) + slot_offsets, dq, mask=slot_mask)
