"""Triton kernels in the styles that people write. The tests parse this file; only the interpreter imports it."""

import triton
import triton.language as tl

LOWEST: tl.constexpr = tl.constexpr(-1e30)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def gated(X, G, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n).to(tl.float32)
    tl.store(Y + at, x * silu(tl.load(G + at, mask=at < n).to(tl.float32)), mask=at < n)


@triton.jit
def persistent_axpy(X, Y, a, n, tiles, BLOCK: tl.constexpr):
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(Y + at, a * tl.load(X + at, at < n) + tl.load(Y + at, at < n), at < n)


@triton.jit
def unmasked_copy(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at))


@triton.jit
def body_and_tail(X, Y, n, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0) * n, tl.arange(0, BLOCK)
    for tile in range(n // BLOCK):
        tl.store(Y + row + tile * BLOCK + lanes, tl.load(X + row + tile * BLOCK + lanes) * 2)
    rest = n // BLOCK * BLOCK + lanes
    tl.store(Y + row + rest, tl.load(X + row + rest, mask=rest < n) * 2, mask=rest < n)


@triton.jit
def row_softmax(X, Y, rows, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        r, c = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        x = tl.load(X + r * n + c, mask=(r < rows) & (c < n), other=LOWEST).to(tl.float32)
        weights = tl.exp(x - tl.max(x, 1)[:, None])
        tl.store(Y + r * n + c, weights / tl.sum(weights, 1)[:, None], mask=(r < rows) & (c < n))


@triton.jit
def online_softmax(X, Y, n, BLOCK: tl.constexpr):
    X, Y, top, total = X + tl.program_id(0) * n, Y + tl.program_id(0) * n, -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + at, mask=at < n, other=-float("inf")).to(tl.float32)
        new = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(x - new))
        top = new
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(Y + at, tl.exp(tl.load(X + at, mask=at < n).to(tl.float32) - top) / total, mask=at < n)


@triton.jit
def variance(X, V, n, BLOCK: tl.constexpr, CAREFUL: tl.constexpr):
    X, total, squares = X + tl.program_id(0) * n, tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(X + at, mask=at < n, other=0)
    mean = tl.sum(total) / n
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        off = tl.load(X + at, mask=at < n, other=0) - mean
        if CAREFUL:
            off = tl.where(at < n, off, 0)
        squares += off * off
    tl.store(V + tl.program_id(0), tl.sum(squares) / n)


@triton.jit
def forgets_a_tail(X, Y, n, BLOCK: tl.constexpr):
    X, Y, total = X + tl.program_id(0) * n, Y + tl.program_id(0) * n, 0.0
    for tile in range(n // BLOCK):
        total += tl.sum(tl.load(X + tile * BLOCK + tl.arange(0, BLOCK)))
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(Y + at, tl.load(X + at, mask=at < n) - total, mask=at < n)


@triton.jit
def partial_sums(X, S, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(S + tl.program_id(0), tl.sum(tl.load(X + at, mask=at < n, other=0)))


@triton.jit
def group_scaled(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n, other=0)
    tl.store(Y + at, x / tl.max(tl.abs(x)), mask=at < n)


@triton.jit
def column_sums(X, S, rows, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    r, c = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(X + r[:, None] * n + c[None, :], mask=(r[:, None] < rows) & (c[None, :] < n), other=0)
    tl.atomic_add(S + c, tl.sum(x.to(tl.float32), 0), mask=c < n)


@triton.jit
def running_sum(X, Y, rows, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CARRIES: tl.constexpr):
    c, before = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros([COLUMNS], tl.float32)
    for first in range(0, rows, ROWS):
        r = first + tl.arange(0, ROWS)
        at, inside = r[:, None] * n + c[None, :], (r[:, None] < rows) & (c[None, :] < n)
        x = tl.load(X + at, mask=inside, other=0)
        sums = tl.cumsum(x, 0)
        if CARRIES:
            sums += before[None, :]
        tl.store(Y + at, sums, mask=inside)
        before += tl.sum(x, 0)


@triton.jit
def embedding(Table, Ids, Y, rows, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    r, c = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    ids, inside = tl.load(Ids + r, mask=r < rows, other=0), (r[:, None] < rows) & (c[None, :] < n)
    tl.store(Y + r[:, None] * n + c[None, :], tl.load(Table + ids[:, None] * n + c[None, :], mask=inside), mask=inside)


@triton.jit
def ragged_sums(X, Ends, S, BLOCK: tl.constexpr, LOOPS: tl.constexpr):
    first, end = tl.load(Ends + tl.program_id(0)), tl.load(Ends + tl.program_id(0) + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for tile in range(tl.cdiv(end - first, BLOCK) if LOOPS else 1):
        at = first + tile * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(X + at, mask=at < end, other=0)
    tl.store(S + tl.program_id(0), tl.sum(total))


@triton.jit
def row_argmax(X, Best, n, BLOCK: tl.constexpr):
    top, place = -float("inf"), 0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + tl.program_id(0) * n + at, mask=at < n, other=-float("inf"))
        here = tl.max(x, 0)
        place = tl.where(here > top, start + tl.argmax(x, 0), place)
        top = tl.maximum(top, here)
    tl.store(Best + tl.program_id(0), place)


@triton.jit
def transpose(X, Y, rows, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, j = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    source = tl.make_block_ptr(X, (rows, n), (n, 1), (i, j), (ROWS, COLUMNS), (1, 0))
    result = tl.make_block_ptr(Y, (n, rows), (rows, 1), (j, i), (COLUMNS, ROWS), (1, 0))
    tl.store(result, tl.trans(tl.load(source, boundary_check=(0, 1))), boundary_check=(0, 1))


@triton.jit
def spaced_scale(X, Y, n, step, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(Y + at, tl.load(X + at * step, mask=at < n) * 3 + 1, mask=at < n)


@triton.jit
def add_bias(X, Bias, Y, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at, mask=at < n) + tl.load(Bias + at % width, mask=at < n), mask=at < n)


@triton.jit
def quantise(X, Q, Scales, rows, n: tl.constexpr, ROWS: tl.constexpr):
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        r = first + tl.arange(0, ROWS)
        at = r[:, None] * n + tl.arange(0, n)[None, :]
        x = tl.load(X + at, mask=r[:, None] < rows, other=1).to(tl.float32)
        scale = tl.max(tl.abs(x), 1) / 127
        tl.store(Q + at, tl.clamp(x / scale[:, None], -127, 127).to(tl.int8), mask=r[:, None] < rows)
        tl.store(Scales + r, scale, mask=r < rows)


@triton.jit
def gelu_with_mask(X, Keep, Y, n, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + at, mask=at < n).to(tl.float32)
        y = 0.5 * x * (1 + tl.erf(x * 0.70710678))
        tl.store(Y + at, tl.where(tl.load(Keep + at, mask=at < n) != 0, tl.maximum(y, -0.1), 0), mask=at < n)


@triton.jit
def product(
    A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WRAPS: tl.constexpr, RELU: tl.constexpr
):
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        if WRAPS:
            a = tl.load(A + (m % M)[:, None] * K + k[None, :], mask=k[None, :] < K, other=0)
        else:
            a = tl.load(A + m[:, None] * K + k[None, :], mask=(m[:, None] < M) & (k[None, :] < K), other=0)
        total += tl.dot(a, tl.load(B + k[:, None] * N + n[None, :], mask=(k[:, None] < K) & (n[None, :] < N), other=0))
    if RELU:
        total = tl.where(total > 0, total, 0.1 * total)
    tl.store(C + m[:, None] * N + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


@triton.jit
def attend(q, K, V, result, total, top, rows, first, end, D: tl.constexpr, BN: tl.constexpr, MASKS: tl.constexpr):
    for start in range(first, end, BN):
        keys = start + tl.arange(0, BN)
        at = keys[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(q, tl.trans(tl.load(K + at))) * 0.125
        if MASKS:
            scores = tl.where(rows[:, None] >= keys[None, :], scores, -1e9)
        new = tl.maximum(top, tl.max(scores, 1))
        weights, fall = tl.exp(scores - new[:, None]), tl.exp(top - new)
        result = result * fall[:, None] + tl.dot(weights.to(q.dtype), tl.load(V + at))
        total, top = total * fall + tl.sum(weights, 1), new
    return result, total, top


@triton.jit
def attention(Q, K, V, Out, S, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, CAUSAL: tl.constexpr):
    head, first = tl.program_id(1) * S * D, tl.program_id(0) * BM
    rows = first + tl.arange(0, BM)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    q, result = tl.load(Q + at), tl.zeros((BM, D), tl.float32)
    total, top = tl.zeros((BM,), tl.float32), tl.full((BM,), -1e9, tl.float32)
    end = first if CAUSAL else S
    result, total, top = attend(q, K + head, V + head, result, total, top, rows, 0, end, D, BN, False)
    if CAUSAL:
        result, total, top = attend(q, K + head, V + head, result, total, top, rows, first, first + BM, D, BN, True)
    tl.store(Out + at, result / total[:, None])


@triton.jit
def shares_of_rows(X, W, Y, share, n: tl.constexpr, ROWS: tl.constexpr, OWN_WEIGHTS: tl.constexpr):
    """A tile may reach into the next program's share, which is harmless only if both compute the same there."""
    weights = tl.load(W + (tl.program_id(0) * n if OWN_WEIGHTS else 0) + tl.arange(0, n))
    for first in range(0, share, ROWS):
        r = tl.program_id(0) * share + first + tl.arange(0, ROWS)[:, None]
        at, inside = r * n + tl.arange(0, n)[None, :], r < share * tl.num_programs(0)
        tl.store(Y + at, tl.load(X + at, mask=inside) * weights[None, :], mask=inside)


@triton.jit
def by_chunk_numbers(X, Chunks, Y, n, BLOCK: tl.constexpr):
    at = tl.load(Chunks + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at, mask=at < n) + 1, mask=at < n)
