"""A launch of each kernel of `kernels.py`, at a size of production or at one that the interpreter can run."""

from pathlib import Path

FILE = Path(__file__).with_name("kernels.py")


def launches(small=False):
    """Return, by name, the kernel and the keywords for `autotile.blocks`."""
    rows, n, flat = (20, 96, 1920) if small else (4096, 1536, 4096 * 1536)
    wide, side, tokens = (n, 48, 64) if small else (49152, 2048, 2048)
    table, half, line = f"f32[{rows},{n}]", f"f16[{rows},{n}]", {"n": flat}
    both, long = {"rows": rows, "n": n}, f"f32[{rows},{wide}]"
    tiles, over_tiles = ["cdiv(n, BLOCK)"], ["cdiv(rows, ROWS)", "cdiv(n, COLUMNS)"]
    cores = 3 if small else 48
    matrices = dict.fromkeys("ABC", f"f16[{side},{side}]") | dict.fromkeys("MNK", side)
    heads = dict.fromkeys(("Q", "K", "V", "Out"), f"f16[2,{tokens},64]") | {"S": tokens, "D": 64}
    shares = {"X": table, "W": table, "Y": table, "share": rows // 2, "n": n}

    def launch(function, arg, choose, grid, **more):
        return f"{FILE}:{function}", {"arg": arg, "choose": choose, "grid": grid, **more}

    def product(**flags):
        return launch("product", matrices | {"WRAPS": False, "RELU": False} | flags, "BM,BN,BK", over_results)

    def ragged(loops, **author):
        arguments = {"X": table, "Ends": f"i32[{rows + 1}]", "S": f"f32[{rows}]", "LOOPS": loops}
        return launch("ragged_sums", arguments | author, "BLOCK", [rows])

    def running(carries, **author):
        arguments = {"X": table, "Y": table, **both, "CARRIES": carries, **author}
        return launch("running_sum", arguments, "ROWS,COLUMNS", ["cdiv(n, COLUMNS)"])

    def variance(careful):
        return launch("variance", {"X": long, "V": f"f32[{rows}]", "n": wide, "CAREFUL": careful}, "BLOCK", [rows])

    over_results = ["cdiv(M, BM)", "cdiv(N, BN)"]
    return {
        "gated": launch("gated", {"X": half, "G": half, "Y": half, **line}, "BLOCK", tiles),
        "axpy": launch(
            "persistent_axpy", {"X": table, "Y": table, "a": 2.5, **line}, "BLOCK", [cores], derive={"tiles": tiles[0]}
        ),
        "unmasked": launch("unmasked_copy", {"X": half, "Y": half, **line}, "BLOCK", tiles),
        "body and tail": launch("body_and_tail", {"X": long, "Y": long, "n": wide}, "BLOCK", [rows]),
        "softmax": launch("row_softmax", {"X": half, "Y": half, **both}, "ROWS,COLUMNS", [cores]),
        "online softmax": launch("online_softmax", {"X": long, "Y": long, "n": wide}, "BLOCK", [rows]),
        "variance": variance(True),
        "careless variance": variance(False),
        "forgotten tail": launch("forgets_a_tail", {"X": long, "Y": long, "n": wide}, "BLOCK", [rows]),
        "partial sums": launch("partial_sums", {"X": table, "S": table, **line, "BLOCK": n}, "BLOCK", tiles),
        "group scales": launch("group_scaled", {"X": table, "Y": table, **line, "BLOCK": n}, "BLOCK", tiles),
        "column sums": launch("column_sums", {"X": half, "S": f"f32[{n}]", **both}, "ROWS,COLUMNS", over_tiles),
        "running sum": running(True),
        "sum in chunks": running(False, ROWS=8),
        "embedding": launch(
            "embedding", {"Table": half, "Ids": f"i32[{rows}]", "Y": half, **both}, "ROWS,COLUMNS", over_tiles
        ),
        "ragged": ragged(True),
        "ragged in one tile": ragged(False, BLOCK=n),
        "argmax": launch("row_argmax", {"X": long, "Best": f"i32[{rows}]", "n": wide}, "BLOCK", [rows]),
        "transpose": launch("transpose", {"X": half, "Y": half, **both}, "ROWS,COLUMNS", over_tiles),
        "spaced": launch("spaced_scale", {"X": table, "Y": table, "n": flat // 3, "step": 3}, "BLOCK", [cores]),
        "bias": launch("add_bias", {"X": half, "Bias": f"f16[{n}]", "Y": half, **line, "width": n}, "BLOCK", tiles),
        "quantise": launch(
            "quantise",
            {"X": half, "Q": f"i8[{rows},{n}]", "Scales": f"f32[{rows}]", "rows": rows, "n": min(n, 256)},
            "ROWS",
            [cores],
        ),
        "gelu": launch("gelu_with_mask", {"X": half, "Keep": f"i8[{flat}]", "Y": half, **line}, "BLOCK", [cores]),
        "product": product(),
        "product and relu": product(RELU=True),
        "wrapped product": product(WRAPS=True),
        "attention": launch("attention", heads | {"CAUSAL": False}, "BM,BN", ["S // BM", 2]),
        "causal attention": launch("attention", heads | {"CAUSAL": True}, "BM,BN", ["S // BM", 2]),
        "overlapping shares": launch("shares_of_rows", shares | {"OWN_WEIGHTS": False}, "ROWS", [2]),
        "separate shares": launch("shares_of_rows", shares | {"OWN_WEIGHTS": True, "ROWS": 2}, "ROWS", [2]),
        "chunk numbers": launch(
            "by_chunk_numbers", {"X": table, "Chunks": f"i32[{rows}]", "Y": table, **line, "BLOCK": n}, "BLOCK", [rows]
        ),
    }
