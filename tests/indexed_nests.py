"""Small nests whose subscripts and guards are read from data."""

from tests.serving_nests import DECLARATIONS, attention, nest

INDEXED = {
    "rows through a block table": nest(
        f"Cache: f32[M, 4, N], {DECLARATIONS}, Y: f32[M, N]",
        """
    for m in range(M):
        for n in range(N):
            Y[m, n] = Cache[Loc[m // 4], m % 4, n]
    """,
    ),
    "attention through a block table": attention(
        "range(ragged(Len[g]))", "Q[g, m, k] * Keys[Loc[j // 4], j % 4, k]", value="V[Loc[j // 4], j % 4, n]"
    ).replace("Keys: f16[M, K], V: f16[M, N]", "Keys: f16[M, 4, K], V: f16[M, 4, N]"),
    "each row's own label": nest(
        f"X: f32[M, M], {DECLARATIONS}, Y: f32[M], Z: f32[M, M]",
        """
    for m in range(M):
        Y[m] = -X[m, Loc[m]]
        Z[m, Loc[m]] = Y[m]
    """,
    ),
    "a sum under a guard": nest(
        f"X: f32[M, N], {DECLARATIONS}, Y: f32[G, N]",
        """
    for g in range(G):
        for n in range(N):
            acc: f32 = 0
            for m in range(M):
                if Loc[m] > Len[g] // 2:
                    acc += X[Loc[m] // 2, n]
            Y[g, n] = acc
    """,
    ),
    "halves written, and a guarded read of more": nest(
        f"X: f32[M, N], {DECLARATIONS}, Y: f32[M, 2 * N + 1], Z: f32[M, 2 * N + 1]",
        """
    for m in range(M):
        for n in range(N):
            Y[m, n] = X[m, n]
            Y[m, n + N] = -X[m, n]
        for k in range(2 * N + 1):
            if Loc[m] % 2 == 0:
                Z[m, k] = Y[m, k]
    """,
    ),
}
