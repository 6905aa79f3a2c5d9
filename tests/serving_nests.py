"""Small nests with ragged loops, prologues, epilogues and online sums, and contents for them."""

import numpy as np

ROWS = "range(ragged(Off[g]), ragged(Off[g + 1]))"
DECLARATIONS = "Off: i32[G + 1], Len: i32[G], Loc: i64[M]"


def nest(parameters, body):
    return f"G, M, N, K = 3, 32, 32, 32\ndef kernel({parameters}):\n" + "".join(
        f"    {line[4:]}\n" for line in body.strip("\n").rstrip().split("\n")
    )


def attention(keys, score="Q[g, m, k] * Keys[j, k]", weight="exp(s[j] - top)", value="V[j, n]", masked="s[j]"):
    return nest(
        f"Q: f16[G, M, K], Keys: f16[M, K], V: f16[M, N], {DECLARATIONS}, O: f32[G, M, N], L: f32[G, M]",
        f"""
    assert finite(V)
    for g in range(G):
        for m in range(M):
            s: f32[M]
            acc: f32[N]
            top: f32 = -inf
            total: f32 = 0
            for n in range(N):
                acc[n] = 0
            for j in {keys}:
                s[j] = 0
                for k in range(K):
                    s[j] += {score}
                top = running_max(top, {masked})
            for j in {keys}:
                p: f32 = {weight}
                total += p
                for n in range(N):
                    acc[n] += f16(p) * {value}
            for n in range(N):
                O[g, m, n] = acc[n] / max(total, 1e-30)
            L[g, m] = max(top, -1e4) + total
    """,
    )


MASKED = "(s[j] if j >= m else -inf)"
RAGGED = {
    "rows scaled by group": nest(
        f"X: f32[M, N], S: f32[G], {DECLARATIONS}, Y: f32[M, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(N):
                Y[m, n] = X[m, n] * S[g]
    """,
    ),
    "segment mean": nest(
        f"X: f32[M, N], {DECLARATIONS}, Y: f32[G, N]",
        f"""
    for g in range(G):
        for n in range(N):
            total: f32 = 0
            for m in {ROWS}:
                total += X[Loc[m], n]
            Y[g, n] = total / max(f32(Off[g + 1] - Off[g]), 1)
    """,
    ),
    "segment softmax": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M], Top: f32[G]",
        f"""
    for g in range(G):
        Top[g] = -100
        for m in {ROWS}:
            Top[g] = max(Top[g], X[m])
        for m in {ROWS}:
            Y[m] = exp(X[m] - Top[g])
    """,
    ),
    "a statement outside the ragged loop": nest(
        f"X: f32[G, M], {DECLARATIONS}, Y: f32[G, M], Z: f32[G]",
        """
    for g in range(G):
        Z[g] = f32(Len[g]) * 2
        for m in range(ragged(Len[g])):
            Y[g, m] = X[g, m] + Z[g]
    """,
    ),
    "padding cleared first": nest(
        f"X: f32[G, M], {DECLARATIONS}, Y: f32[G, M], Z: f32[G, M]",
        """
    for g in range(G):
        for m in range(M):
            Y[g, m] = 0
        for m in range(ragged(Len[g])):
            Y[g, m] = X[g, m]
        for m in range(M):
            Z[g, m] = Y[g, m] + 1
    """,
    ),
    "scan within each group": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M]",
        f"""
    for g in range(G):
        run: f32 = 0
        for m in {ROWS}:
            run = run * 0.5 + X[m]
            Y[m] = run
    """,
    ),
    "a state for each sequence and channel": nest(
        f"X: f32[M, N], Decay: f32[N], {DECLARATIONS}, State: f32[G, N], Y: f32[M, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(N):
                State[g, n] = State[g, n] * Decay[n] + X[m, n]
                Y[m, n] = State[g, n]
    """,
    ),
    "a scan that reads the row before": nest(
        f"X: f32[M, N], {DECLARATIONS}, Y: f32[M + 1, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(N):
                Y[m + 1, n] = Y[m, n] * 0.5 + X[m, n] * f32(g)
    """,
    ),
    "a scan along each ragged row": nest(
        f"X: f32[M, N], {DECLARATIONS}, Y: f32[M, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(1, N):
                Y[m, n] = Y[m, n - 1] * 0.5 + X[m, n] + f32(g)
    """,
    ),
    "groups that overwrite each other in order": nest(
        f"X: f32[G, M, N], {DECLARATIONS}, Y: f32[M, N]",
        """
    for g in range(G):
        for m in range(ragged(Len[g]) // 2, ragged(Len[g])):
            for n in range(N):
                Y[m, n] = Y[m, n] * 0.5 + X[g, m, n]
    """,
    ),
    "sweeps over each group": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M], Z: f32[G]",
        f"""
    for k in range(3):
        for g in range(G):
            for m in {ROWS}:
                Z[g] = Z[g] * 0.5 + Y[m]
                Y[m] = Z[g] * 0.25 + X[m]
    """,
    ),
    "experts' results added to their tokens": nest(
        f"A: f16[M, K], W: f16[G, K, N], Gate: f32[M], {DECLARATIONS}, Y: f32[M, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(N):
                acc: f32 = 0
                for k in range(K):
                    acc += A[m, k] * W[g, k, n]
                Y[Loc[m], n] += Gate[m] * acc
    """,
    ),
    "overlapping ranges": nest(
        f"X: f32[G, M], {DECLARATIONS}, Y: f32[M]",
        """
    for g in range(G):
        for m in range(ragged(Len[g]) // 2, ragged(Len[g])):
            Y[m] += X[g, m]
    """,
    ),
    "two ragged loops": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            Y[m] = 0
            for j in {ROWS}:
                Y[m] += abs(X[m] - X[j])
    """,
    ),
    "a triangle in each group": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            Y[m] = 0
            for j in range(ragged(Off[g]), m + 1):
                Y[m] += X[j]
    """,
    ),
    "a strict triangle in each group": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            Y[m] = 0
            for j in range(ragged(Off[g]), m):
                Y[m] += X[j]
    """,
    ),
    "keys from a prefix, then from a second tensor": nest(
        f"A: f32[G, 16], B: f32[G, M - 16], {DECLARATIONS}, Y: f32[G]",
        """
    for g in range(G):
        Y[g] = 0
        for j in range(ragged(Len[g])):
            Y[g] += A[g, j] if j < 16 else B[g, j - 16]
    """,
    ),
    "offsets that also give counts": nest(
        f"X: f32[M], {DECLARATIONS}, Y: f32[M], Z: f32[G, M]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            Y[m] = X[m] * g
    for g in range(G):
        for j in range(ragged(Off[g + 1]) - ragged(Off[g])):
            Z[g, j] = 1
    """,
    ),
    "groups in a triangle": nest(
        f"X: f32[G, M], {DECLARATIONS}, Y: f32[G, G, M]",
        """
    for g in range(G):
        for h in range(G - g):
            for m in range(ragged(Len[g + h])):
                Y[g, h, m] = X[g, m] * 2
    """,
    ),
    "grouped product onto a bias": nest(
        f"A: f16[M, K], W: f16[G, K, N], Bias: f32[G, N], {DECLARATIONS}, C: f32[M, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(N):
                C[m, n] = Bias[g, n]
                for k in range(K):
                    C[m, n] += A[m, k] * W[g, k, n]
    """,
    ),
    "gathered rows times a group's weights": nest(
        f"A: f16[M, K], W: i8[G, K, N], {DECLARATIONS}, C: f16[M, N]",
        f"""
    for g in range(G):
        for m in {ROWS}:
            for n in range(N):
                acc: f32 = 0
                for k in range(K):
                    acc += A[Loc[m], k] * f16(W[g, k, n])
                C[m, n] = f16(acc)
    """,
    ),
    "a ragged reduction on the cube": nest(
        f"A: f16[M, K], B: f16[M, N], {DECLARATIONS}, C: f32[G, K, N]",
        f"""
    for g in range(G):
        for k in range(K):
            for n in range(N):
                C[g, k, n] = 0
                for m in {ROWS}:
                    C[g, k, n] += A[m, k] * B[m, n]
    """,
    ),
}
MIXED = {
    "both operands computed": nest(
        "A: f32[M, K], W: i8[K, N], S: f16[N], C: f32[M, N]",
        """
    for m in range(M):
        for n in range(N):
            C[m, n] = 0
            for k in range(K):
                C[m, n] += f16(A[m, k]) * f16(f16(W[k, n]) + S[n])
    """,
    ),
    "two epilogues, one in place": nest(
        "A: f16[G, M, K], W: f16[G, N, K], R: f32[G, M, N], C: f32[G, M, N], D: f16[G, M, N]",
        """
    for g in range(G):
        for m in range(M):
            for n in range(N):
                C[g, m, n] = 0
                for k in range(K):
                    C[g, m, n] += A[g, m, k] * W[g, n, k]
                C[g, m, n] = max(C[g, m, n], 0)
                D[g, m, n] = f16(C[g, m, n] + R[g, m, n])
    """,
    ),
    "row sums beside the product": nest(
        "A: i8[M, K], W: i8[K, N], Zero: i32[N], C: i32[M, N]",
        """
    for m in range(M):
        row: i32 = 0
        for k in range(K):
            row += i32(A[m, k])
        for n in range(N):
            acc: i32 = 0
            for k in range(K):
                acc += A[m, k] * W[k, n]
            C[m, n] = acc - row * Zero[n]
    """,
    ),
    "two layers": nest(
        "X: f16[M, K], U: f16[K, M], W: f16[M, N], Y: f16[M, N]",
        """
    for m in range(M):
        hidden: f16[M]
        for j in range(M):
            first: f32 = 0
            for k in range(K):
                first += X[m, k] * U[k, j]
            hidden[j] = f16(max(first, 0))
        for n in range(N):
            second: f32 = 0
            for j in range(M):
                second += hidden[j] * W[j, n]
            Y[m, n] = f16(second)
    """,
    ),
}
ONLINE = {
    "log-sum-exp": nest(
        "X: f32[M, N], Top: f32[M], Sum: f32[M]",
        """
    for m in range(M):
        Top[m] = -inf
        Sum[m] = 0
        for j in range(N):
            Top[m] = running_max(Top[m], X[m, j] * 40)
        for j in range(N):
            Sum[m] += exp((X[m, j] * 40 - Top[m]) / 2) * X[m, j]
    """,
    ),
    "weights that are an output": nest(
        "X: f32[M, N], P: f32[M, N], Sum: f32[M]",
        """
    for m in range(M):
        top: f32 = -inf
        Sum[m] = 0
        for j in range(N):
            top = running_max(top, X[m, j])
        for j in range(N):
            P[m, j] = exp(X[m, j] - top)
            Sum[m] += P[m, j]
    """,
    ),
    "squared weights": nest(
        "X: f32[M, N], Sum: f32[M], Squares: f32[M]",
        """
    for m in range(M):
        top: f32 = -inf
        Sum[m] = 0
        Squares[m] = 0
        for j in range(N):
            top = running_max(top, X[m, j])
        for j in range(N):
            p: f32 = exp(X[m, j] - top)
            Sum[m] += p
            Squares[m] += p * p
    """,
    ),
    "dense attention": attention("range(M)"),
    "attention whose first tiles are all masked": attention("range(M)", weight=f"exp({MASKED} - top)", masked=MASKED),
    "causal attention": attention("range(m + 1)"),
    "paged attention": attention(ROWS, "Q[g, m, k] * Keys[Loc[j], k]", value="V[Loc[j], n]"),
    "causal attention within each sequence": attention("range(ragged(Off[g]), m + 1)").replace(
        "for m in range(M)", f"for m in {ROWS}"
    ),
    "attention over a counted cache": attention("range(ragged(Len[g]))"),
}
NESTS = RAGGED | MIXED | ONLINE


def contents(kernel, generator):
    """Outputs start with contents too, which rows outside every range must keep."""
    rows, arrays = kernel.sizes["M"], {}
    for name, tensor in kernel.tensors.items():
        if name in ("Off", "Len"):
            values = generator.choice([0, 0, rows, rows, *generator.integers(0, rows + 1, 6)], tensor.shape)
            arrays[name] = np.sort(values) if name == "Off" else values
        elif name == "Loc":
            arrays[name] = generator.integers(0, rows, tensor.shape)
        elif tensor.role != "temporary":
            values = generator.integers(-4, 5, tensor.shape)
            arrays[name] = values if tensor.dtype.name.startswith("i") else values / 8
    return arrays
