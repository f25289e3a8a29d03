"""Triton building blocks for the flash kernels.

A *view* is a tensor argument: (pointer, batch stride, head stride, row stride), with contiguous rows.
A *jet* is a tile with its tangent, (x, ẋ), or (x,) when the tangent is zero. Its length is known at compile
time, so absent tangents cost nothing. Results that are never stored are dropped by the compiler.

Triton's shapes are powers of two, so a tile that spans the head width is a tuple of *chunks*: one for each
binary digit of the width, rounded up to a multiple of 16. Width 72 has chunks of 64 and 16 columns.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment, misc"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum that starts here, not at −inf, gives hidden keys a weight of 0 and never NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# float16 weights are scaled so that the largest of each row lies in [2¹⁴, 2¹⁵).
FP16_TOP = tl.constexpr(2.0**14)
LEAST_PEAK = tl.constexpr(2.0**-80)


@triton.jit
def locate(heads, length, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr, first_head=0):
    """This program's (sample, head) and first row. The grid has one axis, as the others stop at 65,535."""
    blocks = tl.cdiv(length, ROWS)
    index, block = first_head + tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if LAST_FIRST:
        block = blocks - 1 - block
    return ((index // heads).to(tl.int64), (index % heads).to(tl.int64)), block * ROWS


@triton.jit
def _address(
    X, head, start, length, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    """The pointers and the mask of the chunk that has COLUMNS columns. All wider chunks precede it."""
    FIRST: tl.constexpr = (WIDTH + 15) // (2 * COLUMNS) * (2 * COLUMNS)
    row, column = tl.arange(0, ROWS), tl.arange(FIRST, FIRST + COLUMNS)
    base = head[0] * X[1] + head[1] * X[2] + tl.cast(start, tl.int64) * X[3]
    offset = row * X[3]
    if WIDTH % 8 == 0:  # Triton itself notes only multiples of 16, and would load width 40 number by number
        base, offset = tl.multiple_of(base, 8), tl.multiple_of(offset, 8)
    inside = tl.full((ROWS, COLUMNS), True, tl.int1)
    if WIDTH < FIRST + COLUMNS:
        inside &= column[None, :] < WIDTH
    if RAGGED:
        inside &= row[:, None] < length - start
    return X[0] + base + (offset[:, None] + column[None, :]), inside


@triton.jit
def _load_chunks(X, head, start, length, ROWS: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr):
    chunks = ()
    for i in tl.static_range(4):
        if (WIDTH + 15) & (128 >> i):
            pointers, inside = _address(X, head, start, length, ROWS, 128 >> i, WIDTH, RAGGED)
            chunks += (tl.load(pointers, inside, 0.0),)
    return chunks


@triton.jit
def load(X, X_DOT, head, start, length, ROWS: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr):
    """A jet of ROWS rows in chunks, padded with zeros. Unless RAGGED, all of the rows must exist."""
    jet = (_load_chunks(X, head, start, length, ROWS, WIDTH, RAGGED),)
    if X_DOT is not None:
        jet += (_load_chunks(X_DOT, head, start, length, ROWS, WIDTH, RAGGED),)
    return jet


@triton.jit
def store(X, x, factor, head, start, length, WIDTH: tl.constexpr):
    """Store the chunks x, with each row times its factor, unless the view X is None."""
    if X is not None:
        for i in tl.static_range(len(x)):
            pointers, inside = _address(X, head, start, length, x[i].shape[0], x[i].shape[1], WIDTH, True)
            tl.store(pointers, x[i] * factor[:, None], inside)


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The initial state of an accumulation: the chunks of a sum and of its tangent, and each row's peak."""
    chunks = ()
    for i in tl.static_range(4):
        if (WIDTH + 15) & (128 >> i):
            chunks += (tl.full((ROWS, 128 >> i), 0.0, tl.float32),)
    return chunks, chunks, tl.full((ROWS,), LEAST_PEAK, tl.float32)


@triton.jit
def scale_rows(x, factor):
    """The chunks x, with each row times its factor."""
    chunks = ()
    for i in tl.static_range(len(x)):
        chunks += (x[i] * factor[:, None],)
    return chunks


@triton.jit
def add_scaled_rows(y, x, factor):
    """The chunks y + factor·x, with one factor for each row."""
    chunks = ()
    for i in tl.static_range(len(x)):
        chunks += (y[i] + x[i] * factor[:, None],)
    return chunks


@triton.jit
def sum_row_products(a, b):
    """Σ a∘b over each row of two tuples of chunks, in float32."""
    total = tl.full((a[0].shape[0],), 0.0, tl.float32)
    for i in tl.static_range(len(a)):
        total += tl.sum(a[i].to(tl.float32) * b[i], 1)
    return total


@triton.jit
def _add_inner(y, a, b, PRECISION: tl.constexpr):
    for i in tl.static_range(len(a)):
        y = tl.dot(a[i], tl.trans(b[i]), y, input_precision=PRECISION)
    return y


@triton.jit
def inner(a, b, PRECISION: tl.constexpr):
    """The jet abᵀ, from two jets in chunks."""
    zero = tl.full((a[0][0].shape[0], b[0][0].shape[0]), 0.0, tl.float32)
    jet = (_add_inner(zero, a[0], b[0], PRECISION),)
    if len(a) + len(b) > 2:
        x_dot = zero
        if len(a) == 2:
            x_dot = _add_inner(x_dot, a[1], b[0], PRECISION)
        if len(b) == 2:
            x_dot = _add_inner(x_dot, a[0], b[1], PRECISION)
        jet += (x_dot,)
    return jet


@triton.jit
def _add_product(y, w, x, PRECISION: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(x)):
        chunks += (tl.dot(w, x[i], y[i], input_precision=PRECISION),)
    return chunks


@triton.jit
def add_products(y, y_dot, w, x, PRECISION: tl.constexpr):
    """Add the jet wx to the chunks (y, ẏ). The jet w has x's dtype."""
    y = _add_product(y, w[0], x[0], PRECISION)
    if len(x) == 2:
        y_dot = _add_product(y_dot, w[0], x[1], PRECISION)
    if len(w) == 2:
        y_dot = _add_product(y_dot, w[1], x[0], PRECISION)
    return y, y_dot


@triton.jit
def accumulate(y, y_dot, peak, w, x, RESCALE: tl.constexpr, REFINE: tl.constexpr, PRECISION: tl.constexpr):
    """Add the jet wx to (y, ẏ). The weights w are rounded to x's dtype for the tensor cores.

    In float16 they would overflow or underflow, so with RESCALE each row is held in units of a power of two
    that follows its largest weight so far. `unit` converts back. If w has a tangent, REFINE spends two more
    products on what rounding took from w and ẇ.
    """
    DTYPE: tl.constexpr = x[0][0].dtype
    weight, weight_dot = w[0], w[len(w) - 1]
    if RESCALE:
        largest = tl.max(tl.maximum(tl.abs(weight), tl.abs(weight_dot)), 1)
        power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        new_peak = tl.maximum(peak, power)
        shrink, gain = peak / new_peak, (1 / new_peak * FP16_TOP)[:, None]
        y, y_dot = scale_rows(y, shrink), scale_rows(y_dot, shrink)
        weight, weight_dot, peak = weight * gain, weight_dot * gain, new_peak
    rounded = (weight.to(DTYPE), weight_dot.to(DTYPE)) if len(w) == 2 else (weight.to(DTYPE),)
    y, y_dot = add_products(y, y_dot, rounded, x, PRECISION)
    if REFINE and len(w) == 2:
        y = _add_product(y, (weight - rounded[0].to(tl.float32)).to(DTYPE), x[0], PRECISION)
        y_dot = _add_product(y_dot, (weight_dot - rounded[1].to(tl.float32)).to(DTYPE), x[0], PRECISION)
    return y, y_dot, peak


@triton.jit
def unit(peak, RESCALE: tl.constexpr):
    return peak * (1 / FP16_TOP) if RESCALE else tl.full(peak.shape, 1.0, tl.float32)


@triton.jit
def logits(s, scale, MASK, head, query, key, queries, keys, CAUSAL: tl.constexpr, RAGGED: tl.constexpr):
    """Scale and mask a tile of scores, in which `query` and `key` each run along one axis.

    MASK is (pointer, batch stride, head stride, key stride), with a query stride if its rows differ.
    The result is in base 2 unless there is a mask, whose lowest finite value would overflow in that base.
    """
    if MASK is None:
        s *= scale * LOG2_E
    else:
        offset, inside = key * MASK[3], key < keys
        if len(MASK) == 5:
            offset, inside = offset + query * MASK[4], inside & (query < queries)
        pointers = MASK[0] + head[0] * MASK[1] + head[1] * MASK[2] + offset
        if MASK[0].dtype.element_ty.is_floating():
            s = s * scale + tl.load(pointers, inside, -float("inf")).to(tl.float32)
        else:
            s = tl.where(tl.load(pointers, inside, 0) != 0, s * scale, -float("inf"))
    if CAUSAL:
        s = tl.where(key <= query, s, -float("inf"))
    if RAGGED and MASK is None:
        s = tl.where(key < keys, s, -float("inf"))
    return s


@triton.jit
def to_base_2(difference, MASK):
    """A difference of two `logits`, ready for exp2."""
    return difference if MASK is None else difference * LOG2_E
