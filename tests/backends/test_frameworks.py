"""Constants to paste: against each framework's limits as arithmetic, and against plans pinned one by one."""

import ast
import contextlib
import itertools
import math
import re
from pathlib import Path

import pytest

import autotile

KIB = 1024
PLAIN = {"hoist": 0, "split": "none", "bypass": "none", "dense": False, "cut": "none"}
DOUBLE = "def f(X: f32[T, D], Y: f32[T, D]):\n for t in range(T):\n  for d in range(D):\n   Y[t, d] = X[t, d] * 2"
DOUBLE = f"T, D = 40, 4100\n{DOUBLE}"


@pytest.fixture
def pasted(cli):
    def run(kernel, form, options="", **sizes):
        result = cli("tile", kernel, "--format", form, *options.split(), *(f"-D{k}={v}" for k, v in sizes.items()))
        assert result.status == 0, result.err
        return result.out

    return run


def cycles(text):
    return [int(own.replace(",", "")) for own in re.findall(r"([\d,]+) modelled", text)]


def shapes(text):
    return [tuple(map(int, own.split(","))) for own in re.findall(r"^using \w+ = GemmShape<(.*)>;$", text, re.M)]


def calls(text):
    found = (node.value for node in ast.parse(text).body)
    return [(ast.unparse(call.func), *map(ast.literal_eval, call.args)) for call in found]


def configs(text):
    lists = {node.targets[0].id: node.value.elts for node in ast.parse(text).body}
    assert all(ast.unparse(call.func) == "triton.Config" for own in lists.values() for call in own)
    return {name: [ast.literal_eval(call.args[0]) for call in own] for name, own in lists.items()}


def pinned(kernel, fixes, **options):
    """The cycles of each that fits."""
    found = []
    for fix in fixes:
        with contextlib.suppress(autotile.Infeasible):
            found.append(autotile.tile(kernel, fix=fix, **PLAIN, **options).cycles)
    return sorted(found)


def compiles_in_catlass(outer, inner, size):
    (m, n, k1), k0 = outer, inner[2]
    aligned = all(side * size % 32 == 0 for side in (m, n, k1, k0))
    fits = 2 * (m + n) * k1 * size <= 512 * KIB and 2 * max(m, n) * k0 * size <= 64 * KIB and 4 * m * n <= 128 * KIB
    return inner[:2] == (m, n) and k0 <= k1 and aligned and fits


@pytest.mark.parametrize(
    ("kernel", "size", "options", "sizes"),
    [
        ("matmul", 2, "", {}),
        ("matmul", 2, "--fix m=512", {"M": 1}),
        ("matmul", 2, "--powers-of-two --cores 1", {"M": 130, "N": 130, "K": 520}),
        ("matmul", 2, "--fix k@L0=512", {"K": 40}),
        ("matmul_int8", 1, "--cores 1", {"M": 8, "N": 1030, "K": 2000}),
        ("matmul_int8", 1, "", {"M": "1,100", "N": 48, "K": 64}),
        ("batch_matmul_cast", 2, "", {"M": 40}),
    ],
)
def test_catlass_shapes_pass_its_static_asserts(kernel, size, options, sizes, pasted):
    outer, inner = shapes(pasted(kernel, "catlass", options, **sizes))
    assert compiles_in_catlass(outer, inner, size)
    assert ("m=512" not in options or outer[0] == 512) and ("L0=512" not in options or inner[2] == 512)


def test_catlass_shapes_are_the_best_that_compile(pasted):
    sizes = {"M": 40, "N": 70, "K": 64}
    text = pasted("matmul_int8", "catlass", "--cores 2", **sizes)
    sides = itertools.product((32, 64), (32, 64, 96), ((32, 32), (64, 32), (64, 64)))
    fixes = [{"m": (m, m), "n": (n, n), "k": k} for m, n, k in sides]
    own = dict(zip("mnk", zip(*shapes(text), strict=True), strict=True))
    options = {"sizes": sizes, "cores": 2, "copies": 2}
    assert cycles(text) == pinned("matmul_int8", fixes, **options)[:1] == pinned("matmul_int8", [own], **options)


def test_catlass_names_other_stages_and_comments_out_the_rest(pasted):
    text = pasted("matmul_bias_gelu", "catlass", "--copies L0B=4 --top 3 --mixed off")
    (_, n, _), (_, _, k0) = shapes(text)
    assert "L0B 4" in text and 4 * n * k0 * 2 <= 64 * KIB and text.count("L1TileShape0") == 3
    assert "on the vector unit" in text.splitlines()[-1]


def test_a_product_keeps_its_prologue_and_epilogue_where_the_framework_can_say_so(pasted):
    sizes = "-D N=512 -D K=1024"
    assert (
        "Band" not in (text := pasted("w4a8", "catlass", sizes)) and "a prologue of k" in text and "an epilogue" in text
    )
    assert pasted("w4a8", "pypto", sizes).count("# Band") == 3
    assert "L1TileShape0" in pasted("matmul_bias_gelu", "catlass", "--fix 1.m=2")


@pytest.mark.parametrize(
    ("kernel", "size", "options", "sizes"),
    [
        ("matmul", 2, "", {"M": 300, "N": 500, "K": 1000}),
        ("matmul", 2, "--fix k@L0=96", {"M": 64, "N": 64, "K": 200}),
        ("matmul", 2, "--fix k=1024", {"M": 64, "N": 64, "K": 1000}),
        ("matmul_int8", 1, "", {"M": 1, "N": 200, "K": 999}),
    ],
)
def test_pypto_cube_shapes_pass_its_checks(kernel, size, options, sizes, pasted):
    ((name, m, k, n),) = calls(pasted(kernel, "pypto", options, **sizes))
    assert name == "pypto.set_cube_tile_shapes"
    assert all(outer % inner == 0 and inner * size % 32 == 0 for inner, outer in (m, k, n))
    assert max(m[0], n[0]) * k[0] * size <= 64 * KIB and 4 * m[0] * n[0] <= 128 * KIB
    assert (m[1] + n[1]) * k[1] * size <= 512 * KIB
    assert ("L0=96" not in options or k[0] == 96) and ("k=1024" not in options or k[1] == 1024)


def test_pypto_shapes_are_the_best_that_divide(pasted):
    sizes, fix = {"M": 256, "N": 256, "K": 112}, {"m": (128, 128), "n": (256, 256)}
    text = pasted("matmul", "pypto", "--fix m=128,128 --fix n=256,256", **sizes)
    pairs = [(outer, inner) for inner in range(16, 113, 16) for outer in range(inner, 112 + inner, inner)]
    assert cycles(text) == pinned("matmul", [fix | {"k": k} for k in pairs], sizes=sizes)[:1]


def test_pypto_has_calls_for_each_band_along_the_tensors_axes(pasted, write):
    cube, (name, _, columns) = calls(pasted("matmul_bias_gelu", "pypto", M=64, N=100, K=64))
    assert cube[0].endswith("cube_tile_shapes") and name == "pypto.set_vec_tile_shapes" and columns % 16 == 0
    swapped = write(DOUBLE.replace("[T, D]", "[D, T]").replace("[t, d]", "[d, t]"))
    assert calls(pasted(swapped, "pypto", "--fix t=8 --fix d=3")) == [("pypto.set_vec_tile_shapes", 3, 8)]


def test_a_pypto_shape_counts_the_elements_of_a_tensor_that_the_user_has(pasted):
    assert "set_vec_tile_shapes(8, 64)  # along the axes of X" in pasted("rope_slice", "pypto", "--fix t=8 --fix p=32")
    assert re.search(r"set_vec_tile_shapes\(\d+, \d+\)  # along the axes of D\n", pasted("grouped", "pypto"))


def test_triton_configs_are_the_best_whose_whole_blocks_fit(pasted, write):
    nest = write(DOUBLE)
    text = pasted(nest, "triton", "--powers-of-two --cores 2 --fix d=8192 --in-place off --top 9 --block t=ROWS")
    expected = [
        (pinned(nest, [{"t": t, "d": 8192}], cores=2, copies=copies, in_place=False)[0], t, copies > 1)
        for t, copies in itertools.product((1, 2, 4, 8), (1, 2))
        if copies * t * 8192 * 4 < 192 * KIB  # the compiler computes in place
    ]
    assert configs(text)["configs"] == [
        {"ROWS": t, "BLOCK_D": 8192, "multibuffer": on} for _, t, on in sorted(expected)
    ]
    assert cycles(text) == sorted(own for own, *_ in expected)


def test_triton_configs_of_a_product_differ_and_reproduce(pasted):
    sizes = {"B": 2, "M": 100, "N": 100, "K": 300}
    text = pasted("batch_matmul_cast", "triton", **sizes)
    found = configs(text)["configs"]
    assert len({str(own) for own in found}) == 5 and cycles(text) == sorted(cycles(text))
    for own, figure in zip(found, cycles(text), strict=True):
        m, n, k, on = own.values()
        fix = {"b": 1, "m": (m, m), "n": (n, n), "k": k}
        assert pinned("batch_matmul_cast", [fix], sizes=sizes, copies=1 + on) == [figure]


def test_triton_with_bands_names_and_a_list_of_sizes(pasted):
    assert list(configs(pasted("softmax", "triton", "--fix c=256", R=8))) == ["configs0", "configs1", "configs2"]
    assert list(configs(pasted("softmax", "triton", "--block c=none"))["configs"][0]) == ["BLOCK_R", "multibuffer"]
    text = pasted("layer_norm", "triton", "--cores 2", T="1,64")
    ((own,),) = configs(text).values()
    options = {"cores": 2, "copies": 1 + own["multibuffer"]}
    each = [pinned("layer_norm", [{"t": own["BLOCK_T"]}], sizes={"T": count}, **options)[0] for count in (1, 64)]
    assert f"{each[0]:,} / {each[1]:,} modelled" in text


@pytest.mark.parametrize("form", ["catlass", "pypto", "triton"])
def test_names_stay_in_comments(form, cli, write):
    nest = (Path(__file__).parents[2] / "schedules" / "matmul.nest").read_text().replace("K", "encoding")
    chip = (Path(__file__).parents[2] / "constraints" / "ascend910b.toml").read_text()
    result = cli("tile", write(nest), "-D", "M=16", "--format", form, "-t", write(chip, "a\nb coding:x\\.toml"))
    assert result.status == 0 and "\\" not in result.out and "encoding = 1024" in result.out.splitlines()[0]
    assert len(shapes(result.out)) == 2 if form == "catlass" else compile(result.out.encode(), "pasted", "exec")


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("softmax --format catlass", 2, "none on the cube"),
        ("matmul --format catlass -t scratchpad", 2, "has none"),
        ("matmul --format catlass --fix m=128,64", 2, "equal tiles"),
        ("matmul --format catlass -D M=1 --fix m=128,64", 2, "must equal"),
        ("matmul --format catlass -D M=1 --fix m=256 --fix n=256", 1, "L0C needs 262144 B"),
        ("matmul --format catlass --hoist B=1", 2, "--hoist"),
        ("matmul --format catlass --copies A_local_L1=1", 2, "each memory"),
        ("matmul_int8 --format catlass --fix n=48", 2, "multiple of 32"),
        ("batch_matmul_cast --format catlass --fix b=2", 2, "must be 1"),
        ("matmul --format pypto --fix k=256,96", 2, "must divide"),
        ("matmul --format catlass --split k=2", 2, "--split"),
        ("matmul --format pypto --split m=2", 2, "--split m"),
        ("matmul --format pypto --hoist B=1", 2, "--hoist"),
        ("flash_attention -D S=256 --format pypto --mixed on", 2, "one product"),
        ("scale_tokens --format pypto --fix d=100", 2, "multiple of 16"),
        ("max_pool --format pypto", 2, "tensor's axes"),
        ("conv2d --format triton", 2, "sums over"),
        ("matmul --format triton --bypass B", 2, "--bypass"),
        ("softmax --format triton --copies 3", 2, "multibuffer"),
        ("softmax --format triton --powers-of-two --fix r=3", 2, "power of two"),
        ("softmax --format triton -D R=1 --fix r=64 --cut none", 1, "UB needs"),
        ("softmax --format triton --block x=X", 2, "unknown loop"),
        ("softmax --format triton --block r=a'b", 2, "LOOP=NAME"),
        ("softmax --format triton --block r=BLOCK_C", 2, "both"),
        ("softmax --format triton --block r=none", 2, "--fix"),
        ("softmax --format triton --solver greedy", 2, "auto"),
        ("softmax --format triton -D R=1,2 --top 2", 2, "--top"),
        ("softmax --format triton -D R=1..9", 2, "fixed sizes"),
        ("softmax --block r=R", 2, "--format triton"),
        ("softmax --powers-of-two", 2, "--format"),
    ],
)
def test_refusals_give_the_cause(command, status, cause, cli):
    result = cli("tile", *command.split())
    assert (result.status, result.out) == (status, "") and cause in result.err


# The limits that each framework sets, its split reductions, and the bands that it cannot express.

MOST_PROGRAMS = 65_535


def product(start="0", result="f16(acc)", operands="f16", sums="f32", stored="f16"):
    return f"""
        M, N, K = 256, 1280, 4096
        def f(A: {operands}[M, K], B: {operands}[K, N], Row: {sums}[N], Column: {sums}[M], C: {stored}[M, N]):
            for m in range(M):
                for n in range(N):
                    acc: {sums} = {start}
                    for k in range(K):
                        acc += A[m, k] * B[k, n]
                    C[m, n] = {result}
    """


BIASED = [product("Row[n]"), product(result="f16(acc + Row[n])"), product(result="f16(max(Row[n] + acc, 0) * 2)")]
WIDE = {"M": 32, "N": 32768, "K": 512}
ROW_SUMS = """
    R, C = 512, 40000
    def f(X: f32[R, C], Y: f32[R]):
        for r in range(R):
            Y[r] = 0
            for c in range(C):
                Y[r] += X[r, c]
"""
NORM_BACKWARD = """
    T, D = 8192, 1024
    def f(X: f32[T, D], dY: f32[T, D], dX: f32[T, D], dW: f32[D]):
        for t in range(T):
            c: f32 = 0
            for d in range(D):
                c += X[t, d] * dY[t, d]
            for d in range(D):
                dX[t, d] = dY[t, d] - X[t, d] * c
                dW[d] += dY[t, d] * X[t, d] * c
"""
MEAN = """
    N = 4194304
    def f(X: f32[N], Y: f32[1]):
        total: f32 = 0
        for i in range(N):
            total += X[i]
        Y[0] = total / N
"""


def ropes(*heads):
    arguments = "".join(f", Q{n}: f32[T, {h}, E], Y{n}: f32[T, {h}, E]" for n, h in enumerate(heads))
    nest = " for t in range(T):\n  for h in range({h}):\n   for e in range(E):\n"
    nest += "    Y{n}[t, h, e] = Q{n}[t, h, e] * Cos[t, e]\n"
    body = "".join(nest.format(n=n, h=h) for n, h in enumerate(heads))
    return f"T, E = 256, 64\ndef f(Cos: f32[T, E]{arguments}):\n{body}"


def programs(config, **extents):
    return math.prod(-(-extent // config[f"BLOCK_{name}"]) for name, extent in extents.items())


@pytest.mark.parametrize("nest", BIASED)
@pytest.mark.parametrize("options", ["", "--mixed off", "-D M=16,256"])
def test_catlass_leaves_room_for_a_bias(nest, options, pasted, write):
    text = pasted(write(nest), "catlass", options)
    (m, n, k), _ = shapes(text)
    assert 2 * (m + n) * k * 2 + 4 * n <= 512 * KIB and 4 * n <= KIB and "bias Row" in text


def test_catlass_takes_the_best_shapes_that_leave_that_room(pasted, write):
    nest = write(BIASED[1])
    text = pasted(nest, "catlass", "--fix m=128 --fix n=128 --fix k@L0=128", K=1024)
    depths = [k for k in range(128, 1025, 16) if 2 * 256 * k * 2 + 4 * 128 <= 512 * KIB]
    fixes = [{"m": (128, 128), "n": (128, 128), "k": (k, 128)} for k in depths]
    assert cycles(text) == pinned(nest, fixes, sizes={"K": 1024}, copies={"*": 2}, mixed=True)[:1]


@pytest.mark.parametrize("nest", BIASED)
def test_the_bias_table_bounds_n(nest, pasted, write):
    (_, _, _, (n, _)), _ = calls(pasted(write(nest), "pypto", **WIDE))
    assert n <= 256 and shapes(pasted(write(nest), "catlass", **WIDE))[1][1] <= 256
    assert calls(pasted(write(nest), "pypto", "--fix n=512,512 -t ascend950", **WIDE))[0][3] == [512, 512]


@pytest.mark.parametrize("result", ["f16(acc)", "f16(acc * Row[n])", "f16(acc + Column[m])"])
def test_other_epilogues_are_no_bias(result, pasted, write):
    assert shapes(pasted(write(product(result=result)), "catlass", "--fix n=512", **WIDE))[0][1] == 512


@pytest.mark.parametrize(
    ("nest", "options", "cause"),
    [
        (BIASED[0], "catlass --fix m=128 --fix n=128 --fix k=512", "with the bias Row, L1 needs 524800 B"),
        (BIASED[1], "catlass --fix n=512", "with the bias Row, BT needs 2048 B"),
        (BIASED[1], "pypto -D N=16 --fix n=512,512", "with the bias Row, BT needs 2048 B"),
        (ROW_SUMS, "pypto --fix r=2 --fix c=8200", "64 KB, needs 65600 B"),
        (ROW_SUMS, "pypto -D C=8 --fix c=16392", "64 KB, needs 65568 B"),
        (ROW_SUMS, "triton -D R=65536 --fix r=1", "65,536 programs, and a grid has at most 65,535"),
        (ROW_SUMS, "triton -D R=8,65536 --fix r=1", "at most 65,535"),
        (ROW_SUMS, "triton -D R=4096 --fix r=1 --split c=16", "at most 65,535"),
    ],
)
def test_a_pin_that_breaks_a_rule_is_refused_by_name(nest, options, cause, cli, write):
    result = cli("tile", write(nest), "--format", *options.split())
    assert (result.status, result.out) == (1, "") and cause in result.err


def test_pypto_takes_the_best_reduction_tile_within_64_kb(pasted, write):
    nest = write(ROW_SUMS)
    text = pasted(nest, "pypto", "--fix r=512 --copies 1 --cores 1", R=4096, C=64)
    options = {"sizes": {"R": 4096, "C": 64}, "copies": 1, "cores": 1}
    within, beyond = (pinned(nest, [{"r": 512, "c": c} for c in cs], **options) for cs in ((8, 16, 24, 32), (64,)))
    assert cycles(text) == within[:1] and beyond[0] < within[0]


@pytest.mark.parametrize("options", ["-D D=20480", "-D D=16400 --powers-of-two", "-D T=64 -D D=64,20480"])
def test_pypto_cuts_a_row_that_is_too_long_to_reduce_whole(options, pasted):
    (_, *sums), _ = calls(pasted("rms_norm", "pypto", options))
    assert 4 * math.prod(sums) <= 64 * KIB


def test_a_size_that_is_short_along_one_loop_still_counts_the_whole_constant(pasted, write):
    nest = ROW_SUMS.replace("R, C = 512, 40000", "R = 4\n    C = 65536 // R")
    ((_, *shape),) = calls(pasted(write(nest), "pypto", "--cores 1 --copies 1 --powers-of-two", R="4,1024"))
    assert 4 * math.prod(shape) <= 64 * KIB


def test_pypto_has_no_i4_product(cli, pasted, write):
    nest = write(product(result="acc", operands="i4", sums="i32", stored="i32"))
    result = cli("tile", nest, "--format", "pypto")
    assert (result.status, result.out) == (2, "") and "no i4 operands" in result.err
    assert shapes(pasted(nest, "catlass"))


@pytest.mark.parametrize("tokens", ["98304", "16,98304"])
def test_triton_keeps_within_its_grid(tokens, pasted):
    text = pasted("swiglu", "triton", T=tokens)
    assert all(programs(config, T=98304, D=11008) <= MOST_PROGRAMS for config in configs(text)["configs"])
    assert "--split t=48" in text


@pytest.mark.parametrize(
    ("kernel", "pins", "sizes"),
    [
        ("layer_norm", "--fix t=5", {"D": 4096}),
        ("rms_norm", "--fix t=3", {"D": 8192}),
        ("softmax", "--fix r=4", {"C": 8192}),
        ("scale_tokens", "--fix t=60 --fix d=1024 --scratch UB=2*t*d", {}),
    ],
)
def test_triton_leaves_room_for_the_compilers_scratch_and_the_users(kernel, pins, sizes, cli):
    options = [*pins.split(), "--copies", "1", "--cut", "none", *(f"-D{name}={size}" for name, size in sizes.items())]
    result = cli("tile", kernel, "--format", "triton", *options)
    assert result.status == 1 and "under Triton's compiler, UB needs" in result.err


def test_triton_takes_the_best_blocks_within_its_grid(pasted):
    sizes = {"T": 131072, "D": 8192}
    text = pasted("scale_tokens", "triton", "--powers-of-two --copies 1 --top 1", **sizes)
    blocks = itertools.product([1 << bits for bits in range(12)], [1 << bits for bits in range(4, 14)])
    fixes = [{"t": t, "d": d} for t, d in blocks if 131072 * 8192 // (t * d) <= MOST_PROGRAMS and t * d <= 1 << 16]
    assert cycles(text) == pinned("scale_tokens", fixes, sizes=sizes, copies=1)[:1]


def test_triton_programs_loop_where_no_blocks_keep_within_its_grid(pasted):
    text = pasted("swiglu", "triton", "--top 1", T=1 << 21)
    (config,) = configs(text)["configs"]
    assert "Launch 48 programs" in text and f"{programs(config, T=1 << 21, D=11008):,} blocks" in text
    assert "48 programs of up to 2,731 blocks" in pasted(
        "swiglu", "triton", "--fix t=1 --fix d=11008 --split t=48", T=131072
    )


@pytest.mark.parametrize(
    ("nest", "sizes", "loop", "extent", "joined"),
    [
        (NORM_BACKWARD, {}, "t", 8192, "dW"),
        (ROW_SUMS, {"R": 1, "C": 1 << 22}, "c", 1 << 22, "Y"),
        (MEAN, {}, "i", 1 << 22, "total"),
        (product(), {"M": 32, "N": 64, "K": 16384}, "k", 16384, "acc"),
    ],
)
@pytest.mark.parametrize("form", ["triton", "pypto"])
def test_a_reduction_is_split_where_that_wins(form, nest, sizes, loop, extent, joined, pasted, write):
    text = pasted(write(nest), form, **sizes)
    (parts,) = map(int, re.findall(rf"Split {loop} in (\d+) parts", text))
    assert parts > 1 and re.search(rf"partial sums of {joined}\b", text)
    best = pasted(write(nest), form, "--top 1", **sizes)
    unsplit = pasted(write(nest), form, "--top 1 --split none", **sizes)
    assert "Split" not in unsplit and 2 * sum(cycles(best)) < sum(cycles(unsplit))
    if form == "pypto":
        assert parts * int(re.search(r"parts of up to ([\d,]+)", text)[1].replace(",", "")) >= extent
        return
    first = next(iter(configs(text).values()))
    counts = re.findall(r"(\d+) programs of up to (\d+) blocks", text)
    for config, (launched, blocks) in zip(first, counts, strict=True):
        assert int(launched) % parts == 0 and int(blocks) == -(-programs(config, **{loop.upper(): extent}) // parts)


def test_a_printed_split_reproduces_under_pins(pasted, write):
    nest = write(NORM_BACKWARD)
    text = pasted(nest, "triton", "--top 3")
    options = PLAIN | {"split": {"t": int(re.search(r"Split t in (\d+)", text)[1])}}
    for config, figure in zip(configs(text)["configs"], cycles(text), strict=True):
        fix, copies = {"t": config["BLOCK_T"], "d": config["BLOCK_D"]}, 1 + config["multibuffer"]
        assert autotile.tile(nest, fix=fix, copies=copies, **options).cycles == figure


def test_each_size_of_a_list_has_its_own_parts(pasted, write):
    text = pasted(write(NORM_BACKWARD), "triton", T="1,8192")
    assert "At T = 8192: Split t in" in text and "At T = 1:" not in text


def test_a_kernel_is_not_cut_for_a_split_that_its_options_rule_out(pasted):
    assert list(configs(pasted("rms_norm", "triton", "--block d=none", T=1, D=16384))) == ["configs"]


@pytest.mark.parametrize("heads", [(32, 8), (32, 8, 4, 2, 6)])
def test_a_band_that_pypto_cannot_express_is_cut(heads, pasted, write):
    found = calls(pasted(write(ropes(*heads)), "pypto"))
    assert [len(call) for call in found] == [4] * len(heads)


def test_catlass_parts_two_products(pasted):
    assert len(shapes(pasted("swiglu_quant", "catlass", E=1, K=256, N=256))) == 4


def test_a_band_that_no_cut_helps_is_left_out_with_its_cause(pasted, write):
    nest = """
        def f(X: f32[64, 64], Y: f32[64, 64], P: f32[2, 3, 4, 5, 8], Q: f32[2, 3, 4, 5, 8]):
            for i in range(64):
                for j in range(64):
                    Y[i, j] = X[i, j] * 2
            for a in range(2):
                for b in range(3):
                    for c in range(4):
                        for d in range(5):
                            for e in range(8):
                                Q[a, b, c, d, e] = P[a, b, c, d, e] * 2
    """
    text = pasted(write(nest), "pypto")
    assert len(calls(text)) == 1 and re.search(r"Band 1, of S1\n# Left out.* has 5 axes", text)


def test_a_skewed_recurrence_gives_up_its_outer_loop(pasted, write):
    nest = """
        def f(A: f32[4096], B: f32[4096]):
            for t in range(8):
                for i in range(1, 4095):
                    B[i] = A[i - 1] + A[i + 1]
                for i in range(1, 4095):
                    A[i] = B[i - 1] + B[i + 1]
    """
    text = pasted(write(nest), "triton", "--top 1")
    assert len(configs(text)) == 2 == text.count("runs once for each t")


ROW_MAXIMA = """
def f(X: {0}[{1}, {2}], Y: {0}[{1}]):
    for r in range({1}):
        Y[r] = -inf
        for c in range({2}):
            Y[r] = max(Y[r], X[r, c])
"""


def test_a_split_maximum_says_what_its_output_starts_at(cli, write):
    assert "first fill Y with -inf" in cli("tile", write(ROW_MAXIMA.format("f32", 3, 200000)), "--format", "triton").out


def test_pyptos_limit_counts_the_type_that_a_reduction_is_composed_in(cli, write):
    result = cli("tile", write(ROW_MAXIMA.format("bf16", 512, 24000)), "--format", "pypto", "--fix", "c=24000")
    assert result.status == 1 and "64 KB, needs 96000 B" in result.err
