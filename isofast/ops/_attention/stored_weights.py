"""The pair backward in the minimum of 15 tile products, without atomics.

The sweep for dQ stores its jets P and dS in bfloat16, for a few heads at a time. Then dK = s·dSᵀQ and
dV = PᵀG are plain matrix products, which recompute nothing.

A stored jet has the axes (head, 2, key block, query, BLOCK_KEYS), with queries and keys padded to 128.
Within a block, the keys that one thread of a tensor-core product holds are adjacent, so that it writes them
with one 16-byte store and without a pass through shared memory.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"

import triton
import triton.language as tl
from torch import Tensor

from isofast.ops._attention.layout import Problem
from isofast.ops._attention.tile_ops import add_products, load, locate, store, zeros

BLOCK_KEYS = tl.constexpr(32)


def count_head_bytes(query_count: int, key_count: int) -> int:
    """The bytes that P, Ṗ, dS and dṠ take for one head."""
    return 4 * 2 * (query_count + -query_count % 128) * (key_count + -key_count % 128)


def allocate_weights(problem: Problem, head_count: int) -> tuple[Tensor, ...]:
    """Memory for the jets P and dS of `head_count` heads."""
    q = problem.q.primal
    head_bytes = count_head_bytes(q.shape[2], problem.k.primal.shape[2])
    return q.new_empty(2, head_count * head_bytes // 4).unbind()


@triton.jit
def _address_weights(W, head_index, query, key, queries, keys):
    """The pointers to a (query, key) tile of one head in the group, and the offset of its tangent."""
    padded_queries = tl.cdiv(queries, 128) * 128
    size = padded_queries * (tl.cdiv(keys, 128) * 128)
    column = key // BLOCK_KEYS * (padded_queries * BLOCK_KEYS) + key % BLOCK_KEYS
    return W + head_index * 2 * size + (query[:, None] * BLOCK_KEYS + column[None, :]), size


@triton.jit
def store_weights(W, jet, query, key, queries, keys):
    """Store a jet of BLOCK_KEYS keys. The rows are reordered along with their pointers, the keys alone."""
    ROWS: tl.constexpr = query.shape[0]
    query = query.reshape(ROWS // 16, 2, 8).permute(1, 0, 2).reshape(ROWS)
    head_index = tl.program_id(0) // tl.cdiv(queries, ROWS)
    pointers, size = _address_weights(W, head_index, query, key, queries, keys)
    for i in tl.static_range(2):
        x = jet[i].to(W.dtype.element_ty).reshape(ROWS // 16, 2, 8, 4, 4, 2).permute(1, 0, 2, 4, 3, 5)
        tl.store(pointers + i * size, x.reshape(ROWS, BLOCK_KEYS))


@triton.jit
def _restore_key_order(chunks):
    restored = ()
    for i in tl.static_range(len(chunks)):
        x = chunks[i].reshape(chunks[i].shape[0] // BLOCK_KEYS, 4, 4, 2, chunks[i].shape[1])
        restored += (x.permute(0, 2, 1, 3, 4).reshape(chunks[i].shape),)
    return restored


# fmt: off
@triton.jit
def _multiply_weights(
    W, X, X_DOT, Y, Y_DOT, sizes, scale,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: on
    """This program's rows of the jet Y = scale·WᵀX. Queries past the end have stored weights of 0."""
    first_head, heads, queries, keys = sizes
    head, start = locate(heads, keys, ROWS, False, first_head)
    head_index, key = tl.program_id(0) // tl.cdiv(keys, ROWS), start + tl.arange(0, ROWS)
    y, y_dot, _ = zeros(ROWS, WIDTH)
    for at in range(0, queries, STEP):
        pointers, size = _address_weights(W, head_index, at + tl.arange(0, STEP), key, queries, keys)
        w = tl.trans(tl.load(pointers)), tl.trans(tl.load(pointers + size))
        y, y_dot = add_products(y, y_dot, w, load(X, X_DOT, head, at, queries, STEP, WIDTH, RAGGED), "tf32")
    factor = tl.full((ROWS,), scale, tl.float32)
    store(Y, _restore_key_order(y), factor, head, start, keys, WIDTH)
    store(Y_DOT, _restore_key_order(y_dot), factor, head, start, keys, WIDTH)


# fmt: off
@triton.jit(do_not_specialize=["heads", "first_head"])
def product_kernel(
    P, DS, Q, Q_DOT, G, G_DOT, DK, DK_DOT, DV, DV_DOT, first_head, heads, queries, keys, scale,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    RESCALE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: on
    """dK and then dV, for ROWS keys. It takes the settings of the other sweeps, and ignores some."""
    sizes = first_head, heads, queries, keys
    _multiply_weights(DS, Q, Q_DOT, DK, DK_DOT, sizes, scale, WIDTH, ROWS, STEP, RAGGED)
    _multiply_weights(P, G, G_DOT, DV, DV_DOT, sizes, 1.0, V_WIDTH, ROWS, STEP, RAGGED)
