"""Regions. Shapes and offsets are those of MLIR's affine data copy generation."""

import json

import islpy as isl
import numpy as np
import pytest

import autotile


@pytest.fixture
def region(write):
    def of(shape, loops, statement, depth):
        lines = [f"def f(A: f32[{shape}], Y: f32):"]
        lines += [f"{' ' * k}for {loop}:" for k, loop in enumerate(loops.split("; "), 1)]
        lines.append(" " * len(lines) + (statement if "=" in statement else f"Y = {statement}"))
        (found,) = (r for r in autotile.regions(write("\n".join(lines)), depth) if r["tensor"] == "A")
        return found

    return of


CASES = {
    "R1": ("100", "i in range(32); j in range(i, i + 8)", "A[j]", 1, [8], ["i"]),
    "R2": ("100", "i in range(32); j in range(i, i + 8)", "A[j]", 0, [39], [0]),
    "R3": (
        "256, 1024",
        "i in range(8); j in range(32); a in range(32); b in range(32)",
        "A[32 * i + a, 32 * j + b]",
        2,
        [32, 32],
        ["32*i", "32*j"],
    ),
    "R4": ("100, 100", "i in range(M); j in range(N)", "A[i, j]", 0, [100, 100], [0, 0]),
    "R5": ("100, 100", "i in range(4); j in range(N)", "A[i + 2, j]", 0, [4, 100], [2, 0]),
    "R6": ("P, Q", "i in range(M); j in range(N)", "A[i, j]", 0, None, [0, 0]),
    "R7": ("P, Q", "i in range(4); j in range(8)", "A[i, j]", 0, [4, 8], [0, 0]),
    "R8": ("100, 100", "i in range(100); j in range(8)", "A[i, j + S + 9]", 0, [100, 8], [0, "S + 9"]),
    "R9": ("100", "i in range(16)", "A[2 * i + 3]", 0, [31], [3]),
    "R10": ("130", "t in range(0, 128, 16); i in range(16)", "A[t + i] + A[t + i + 2]", 1, [18], ["t"]),
    "R11": ("100", "t in range(0, 100, 32); i in range(t, min(t + 32, 100))", "A[i]", 1, [32], ["t"]),
    "R12": ("64, 64, 64", "i in range(4); j in range(8); k in range(16)", "A[i, j, k]", 0, [4, 8, 16], [0, 0, 0]),
    "R13": ("16, 16", "i in range(16); j in range(i + 1)", "A[i, j]", 1, [1, 16], ["i", 0]),
    "R14": ("64, 64", "i in range(100)", "A[i // 8, i % 8]", 0, [13, 8], [0, 0]),
    "R15": ("8", "i in range(4)", "A[2 * i] = 1", 0, [7], [0]),
}


@pytest.mark.parametrize("name", CASES)
def test_shape_and_offset(name, region):
    *nest, shape, offset = CASES[name]
    found = region(*nest)
    assert (found["shape"], found["offset"]) == (shape, offset)
    assert found["bytes"] == (shape and 4 * np.prod(shape))


def test_sets_are_parametric(region):
    assert isl.Set(region(*CASES["R1"][:4])["set"]) == isl.Set("[i] -> { A[x] : 0 <= i < 32 and i <= x < i + 8 }")
    assert isl.Set(region(*CASES["R6"][:4])["set"]) == isl.Set(
        "[P, Q, M, N] -> { A[x, y] : 0 <= x < M, P and 0 <= y < N, Q }"
    )


def levels(transfer):
    return transfer["burst"], [(level["count"], level["stride"]) for level in transfer["levels"]]


def test_transfers(region):
    found = {name: region(*CASES[name][:4])["transfer"] for name in ("R3", "R4", "R7", "R11", "R12", "R15")}
    assert levels(found["R3"]) == (32, [(32, 1024)])
    assert levels(found["R4"]) == (10000, [])
    assert levels(found["R7"]) == (8, [(4, "Q")])  # not one flat run: the rows are Q apart
    assert levels(found["R12"]) == (16, [(4, 4096), (8, 64)])  # two stride levels
    assert levels(found["R15"]) == (1, [(4, 2)]) and not found["R15"]["load_first"]  # the gaps are left alone
    assert [eval(found["R11"]["burst"], {"t": t}) for t in (0, 64, 96)] == [32, 32, 4]  # clamped at the tail


def test_a_write_with_irregular_gaps_is_loaded_first(region):
    assert region("16, 16", "i in range(16); j in range(i + 1)", "A[i, j] = 0", 0)["transfer"]["load_first"]


def test_the_command(cli):
    found = json.loads(cli("regions", "matmul", "--depth", 2, "-D", "K=64").out)
    assert [(r["tensor"], r["access"], r["shape"]) for r in found] == [
        ("C", "write", [1, 1]),
        ("A", "read", [1, 64]),
        ("B", "read", [64, 1]),
        ("C", "read", [1, 1]),
    ]
    assert cli("regions", "matmul", "--depth", 4).status == 2
