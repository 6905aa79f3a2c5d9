"""`autotile pack` and `autotile.pack`, as a user calls them."""

import csv
import io
import itertools
import random
import subprocess
import sys

import pytest

import autotile
from tests.alloc.test_pack_search import FRAGMENTED

CLEAN = "id,lower,upper,size\na,0,3,4\n007,1,9,2\nc,3,9,4\n"
PACKED = "id,lower,upper,size,offset\na,0,3,4,0\n007,1,9,2,4\nc,3,9,4,0\n"
TIGHT = [{"id": k, "lower": lower, "upper": upper, "size": size} for k, (size, lower, upper) in enumerate(FRAGMENTED)]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def checked_height(rows, offsets):
    boxes = [(int(r["lower"]), int(r["upper"]), x, x + int(r["size"])) for r, x in zip(rows, offsets, strict=True)]
    for one, other in itertools.combinations(boxes, 2):
        assert one[1] <= other[0] or other[1] <= one[0] or one[3] <= other[2] or other[3] <= one[2]
    assert min(offsets) >= 0
    return max(box[3] for box in boxes)


@pytest.fixture
def pack(cli):
    return lambda text, capacity=6, *more: cli("pack", "-", "--capacity", capacity, *more, stdin=text)


def test_it_prints_the_csv_and_nothing_else(pack, write, tmp_path):
    assert vars(pack(CLEAN)) == {"status": 0, "out": PACKED, "err": ""}
    assert pack(CLEAN, "1 KiB", "-o", tmp_path / "out.csv").out == "" and (tmp_path / "out.csv").read_text() == PACKED
    assert pack(PACKED).out == PACKED
    assert autotile.pack(write(CLEAN), 6) == autotile.pack(rows_of(CLEAN), "6 B") == [0, 4, 0]
    assert pack("id,lower,upper,size", 0).out == "id,lower,upper,size,offset\n"


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")),
        *(CLEAN.replace(",", delimiter).encode() for delimiter in (";", "\t", " , ", "|")),
        *(CLEAN.replace("\n", ending).encode() for ending in ("\r\n", "\r", "\n\n", ",,\n", "\n,,,\n")),
        CLEAN.replace("id,lower,upper,size", '"ID","Lower","UPPER","Size"').encode(),
        b"sep=;\nBuffers of layer 3\n\n" + CLEAN.replace(",", ";").rstrip().encode(),
    ],
)
def test_files_as_people_save_them(data, cli, write):
    assert cli("pack", write(data), "--capacity", 6).out == PACKED


def test_other_columns_pass_through(pack):
    text = 'note,size,offset,upper,lower,id\n"x, ""y""\nz",0x4,,3,0,1e3\nGröße,2,0.0,9,1,1e3\n'
    assert pack(text).out == text.replace("0x4,,", "0x4,2,").replace("0.0", "0")


def test_what_may_be_a_slip_is_pointed_out(pack):
    result = pack("id,lower,upper,size,align\na,0,1,2,4\nTotal,0,1,2,4")
    assert result.status == 0 and ":1: the column 'align' is only passed through; did you mean 'alig" in result.err
    assert ":3: the row 'Total' is placed as a buffer" in result.err


@pytest.mark.parametrize(
    ("text", "capacity", "offsets"),
    [
        ("buffer_id,begin,end,size\na,0,1,2\nb,1,1,2\nc,2,3,4", 4, [0, 2, 0]),
        ("buffer,start,end,size,gaps\na,0,5,2,2-3\nb,2,3,2,", 2, [0, 0]),
        ("lower,upper,size,alignment\n0,1,3,4\n0,1,4,4", 7, [4, 0]),
        ("lower,upper,size,offset\n0,2,2,1\n0,1,1,\n1,2,2,", 5, [1, 0, 3]),
        ("lower,upper,size,hint\n0,2,2,7\n0,1,1,3\n0,1,2,-1\n1,2,1,99", 9, [7, 3, 0, 0]),
        ("lower,upper,size,hint\n0,2,2,1\n0,1,2,", 4, [2, 0]),
        ("lower,upper,size,gaps\n0,9,2,6-7 2-4\n2,4,2,\n6,7,2,", 2, [0, 0, 0]),
        ("lower,upper,size,gaps\n0,10,2,0-5@0:1\n0,10,2,5-10@0:1", 4, [0, 2]),
        ("lower,upper,size,gaps\n0,9,4,2-4@1:3\n2,4,1,\n2,4,1,", 4, [0, 0, 3]),
        ("lower,upper,size\n-5,5,4\n0,0,4\n0,3,0", 4, [0, 0, 0]),
    ],
)
def test_columns(text, capacity, offsets, pack):
    assert [int(row["offset"]) for row in rows_of(pack(text, capacity).out)] == offsets


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "<stdin>: it is empty"),
        ("a,0,3,4\n" + CLEAN, ":1: expected a header"),
        ("\x00\x01", ":1: expected a header"),
        ("id,lower,upper\n", ":1: there is no column 'size'"),
        ("id,lower,upper,end,size\n", ":1: two columns give upper"),
        (CLEAN + "\nd,0,1", ":6: the header has 4 cells, and this row has 3"),
        (CLEAN + "d,0,1,1,024", ":5: the header has 4 cells, and this row has 5"),
        (CLEAN + '"d,0,1,1\ne,0,1,1', ":5: this is not valid CSV"),
        (CLEAN + "d,0,1,1.000", ":5: size is '1.000'; write a whole number"),
        (CLEAN + "d,0,1,1.04858E+06", ":5: size is '1.04858E+06'"),
        (CLEAN + "d,0,,1", ":5: upper is empty"),
        (CLEAN + "d,0,1,-1", ":5: size is -1, and must be at least 0"),
        (CLEAN + f"d,0,1,{2**41}", ":5: size is over the limit of 2^40"),
        pytest.param(CLEAN + "d,0,1," + "9" * 5000, ":5: size is '999", id="5000 digits"),
        (CLEAN + "d,2,1,1", ":5: it ends at 1, before it starts at 2"),
        ("lower,upper,size,alignment\n0,1,1,0", ":2: alignment is 0"),
        ("lower,upper,size,alignment,offset\n0,1,1,4,2", ":2: offset is 2, which is not a multiple"),
        ("lower,upper,size,gaps\n0,9,2,3:4", ":2: the gap '3:4' is not written as"),
        ("lower,upper,size,gaps\n0,9,2,8-10", ":2: the gap 8-10 is not an interval within"),
        ("lower,upper,size,gaps\n0,9,2,1-2@1:3", ":2: the window of the gap 1-2@1:3"),
        ("lower,upper,size,gaps\n0,9,2,3-5 1-4", ":2: the gaps 1-4 and 3-5 overlap"),
    ],
)
def test_bad_files(text, cause, pack):
    result = pack(text)
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_bad_options(pack, cli):
    for options in (["192 KB"], [-1], [6, "--effort", -1], [6, "--effort", "nan"], [6, "-o", "/no/such/folder/x"]):
        assert pack(CLEAN, *options).status == 2
    assert cli("pack", "absent.csv", "--capacity", 6).status == cli("pack", "-").status == 2
    for buffers, capacity in [(None, 6), ([(0, 1, 2)], 6), ([{"size": 1}], 6), (TIGHT, 6.5), (TIGHT, -1)]:
        with pytest.raises(autotile.InputError):
            autotile.pack(buffers, capacity)


def test_damaged_files_give_no_traceback(pack):
    rng = random.Random(0)
    text = "id,lower,upper,size,alignment,offset,hint,gaps\na,0,9,4,2,0,,2-4@1:3\nb,2,4,1,1,,3,\nc,1,5,2,2,,,2-3\n"
    statuses = set()
    for _ in range(120):
        at = rng.randrange(40, len(text))
        damage = rng.choice([*'0123456789,"\n-@: \0', "", str(2**40 - 1)])
        statuses.add(pack(text[:at] + damage + text[at + rng.randrange(2) :]).status)
    assert statuses == {0, 1, 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN, "(proved): 6 bytes are live at time 1. The height reached is 6,"),
        ("lower,upper,size,offset\n0,1,2,4", "(proved): a pinned buffer ends at 6. The height reached is 6,"),
        (
            "lower,upper,size,alignment\n0,1,2,4\n0,1,2,4",
            "(proved): every placement is ruled out. The height reached is 6",
        ),
        ("lower,upper,size\n0,0,6", "(proved): every placement is ruled out. The height reached is 6"),
        ("id,lower,upper,size,offset\na,0,2,2,0\nb,0,9,1,4\nc,1,3,2,1", "'a' (<stdin>:2) and 'c' (<stdin>:4) overlap"),
    ],
)
def test_a_refusal_says_why(text, words, pack):
    result = pack(text, 5)
    assert (result.status, result.out) == (1, "") and words in result.err


def test_only_a_finished_search_is_a_proof():
    for effort, proved in [(1, True), (0.00002, False), (0, False)]:
        with pytest.raises(autotile.Infeasible, match=r"\(proved\)" if proved else "not proved") as caught:
            autotile.pack(TIGHT, 8, effort=effort)
        assert caught.value.proved == proved and caught.value.height == checked_height(TIGHT, caught.value.offsets)
        assert caught.value.height == 9 or not proved


def test_the_order_of_rows_does_not_matter():
    rng = random.Random(0)
    rows = [
        {"id": k, "lower": k // 3, "upper": k // 3 + rng.randint(1, 6), "size": rng.randint(1, 9)} for k in range(90)
    ]
    peak = max(sum(r["size"] for r in rows if r["lower"] <= time < r["upper"]) for time in range(30))
    offsets, shuffled = autotile.pack(rows, peak), rng.sample(rows, len(rows))
    assert checked_height(rows, offsets) == peak
    assert autotile.pack(shuffled, peak) == [offsets[row["id"]] for row in shuffled]


def test_no_compiler_is_loaded():
    code = (
        f"import autotile, sys; autotile.pack({TIGHT}, 9); autotile.tile('softmax'); assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", "ABCDEFHJ")  # the three slowest are left to the benchmark
@pytest.mark.sampled
def test_minimalloc_instances_fit_their_capacity(name, shared, cli):
    if not (path := shared / "data" / "minimalloc" / f"{name}.1048576.csv").exists():
        pytest.skip("MiniMalloc's instances are not beside this checkout")
    rows = rows_of(cli("pack", path, "--capacity", "1 MiB").out)
    assert checked_height(rows, [int(row.pop("offset")) for row in rows]) <= 1 << 20
    assert rows == rows_of(path.read_text())
