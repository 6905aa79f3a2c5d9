"""The one table of options. An entry gives a typed keyword, its flag, the form of its value, and its help.

A function or a command takes the entries of one class. A pin fills the field of its name in `ir.pins.Pins`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict, get_args

from autotile.frontends.sample import Inputs
from autotile.ir.pins import Counts, Names
from autotile.ir.plan import Plan
from autotile.model.model import Goal
from autotile.options import forms
from autotile.search.solvers import Solver

Formula = str | int | Callable[[dict[str, Any]], Any]  # a function takes the arguments by name
FileName = str | os.PathLike[str]
GivenPlan = Plan | FileName | dict[str, Any]  # a string may also be the JSON itself


class Option(NamedTuple):
    form: forms.Form
    metavar: str | None
    help: str
    flag: str | None = None  # if it is not the keyword, with dashes
    default: object = None


# fmt: off
class LoadPins(TypedDict, total=False):
    """The pins that shape a load, which are all that `packing` takes."""

    fix: Annotated[Mapping[str, int | Sequence[int]] | None, Option(forms.TILES, "LOOP=TILE",
        "m=128; k=256,64 from the outermost level in; k@L0=64 for one level; 1.m=32 for band 1 alone")]
    order: Annotated[Names, Option(forms.ORDER, "LOOPS",
        "the tile loops, outermost first, as in n,m,k")]
    hoist: Annotated[Counts, Option(forms.counts("a hoist", "N or TENSOR=N", least=0), "TENSOR=N",
        "load above N tile loops, into a packed buffer; N alone is for every tensor, and 0 hoists nothing")]
    transpose: Annotated[Names, Option(forms.NAMES, "TENSOR",
        "store its tiles with their dimensions reversed")]


class PinOptions(LoadPins, total=False):
    """Whatever is pinned stays, and the rest is optimised."""

    copies: Annotated[Counts, Option(forms.counts("a number of copies", "N or NAME=N"), "N",
        "1 for every transferred buffer but accumulators; L0B=4 for a memory's; A_local_L1=1 for one")]
    cores: Annotated[int | None, Option(forms.number("the number of cores"), "N",
        "use at most this many cores")]
    split: Annotated[Mapping[str, int] | str | None, Option(forms.PARTS, "LOOP=N",
        "deal a loop to the cores in N parts; none splits no reduction")]
    bypass: Annotated[Names, Option(forms.NAMES_OR_NONE, "TENSOR",
        "the operands that skip L1, or none")]
    in_place: Annotated[bool | None, Option(forms.SWITCH, None,
        "whether a result may take the place of an operand")]
    dense: Annotated[bool | None, Option(forms.SWITCH, None,
        "whether short contiguous rows are stored without padding")]
    cut: Annotated[Names, Option(forms.NAMES_OR_NONE, "STATEMENT",
        "begin a band here, as in S2; none cuts only where it must")]
    divide: Annotated[Names, Option(forms.NAMES, "LOOP",
        "take only tiles that divide the extent")]
    scratch: Annotated[Mapping[str, int | str] | None, Option(forms.SCRATCH, "MEMORY=BYTES",
        "private space, which may grow with tiles: 'UB=10240*s + 512'")]
    queues: Annotated[Names, Option(forms.SORTED_NAMES, "TENSORS",
        "only these have buffers outside the scratch, as in X,Y")]
    mixed: Annotated[bool | None, Option(forms.SWITCH, None,
        "whether cube and vector cores work at once, in one band, wherever they can")]
    skip_tiles: Annotated[bool | None, Option(forms.SWITCH, None,
        "whether the empty tiles of a triangle or a window may be left out")]
    reuse: Annotated[bool | None, Option(forms.NEGATIVE_FLAG, None,
        "without reuse, every buffer has bytes of its own", "--no-reuse")]


class PromiseOptions(TypedDict, total=False):
    """Of the tensors' contents, as `assert` states them in a nest."""

    distinct: Annotated[Names, Option(forms.NAMES, "TENSOR",
        "a promise that no two iterations reach one element through its indices")]
    finite: Annotated[Names, Option(forms.NAMES, "TENSOR",
        "a promise that it holds no inf or NaN")]


class HeaderOptions(TypedDict, total=False):
    include: Annotated[FileName | Sequence[FileName] | None, Option(forms.FOLDERS, "FOLDER",
        "for a kernel in C, look for headers here too", "-I")]


class SizeOptions(HeaderOptions, total=False):
    sizes: Annotated[Mapping[str, int | Sequence[int] | str] | None, Option(forms.SIZES, "NAME=N",
        "set one of the kernel's sizes, or a macro of C. A range, T=0..65536 or in Python (0, 65536), is known only "
        "at launch; a list, T=1,16,2048 or [1, 16, 2048], asks for one tiling of all", "-D")]


class PackingOptions(SizeOptions, PromiseOptions, LoadPins, total=False):
    unknown: Annotated[Names, Option(forms.NAMES, "SIZES",
        "leave these unknown despite their defaults, as in M,K")]


class SweepOptions(HeaderOptions, PromiseOptions, PinOptions, total=False):
    goal: Annotated[str, Option(forms.choice(get_args(Goal)), None,
        "minimise modelled cycles (the default), or traffic: the bytes to and from DDR", default="cycles")]


class SearchOptions(SizeOptions, SweepOptions, total=False):
    solver: Annotated[str, Option(forms.choice(get_args(Solver)), None,
        "auto (the default) is branch and bound, and scip closes the proof in SCIP; "
        "exhaustive is the oracle, and greedy is AKG's search", default="auto")]
    inputs: Annotated[Inputs, Option(forms.ARRAYS, "I.npz",
        "arrays by tensor name; ragged loops are costed for their contents")]
    on_note: Annotated[Callable[[str], object] | None, Option(forms.CALLBACK, None,
        "called with each sentence that the command would print to standard error")]


class TopOptions(TypedDict, total=False):
    top: Annotated[int | None, Option(forms.number("the number of answers"), "K",
        "a list of the K best answers (for Triton's constants, 5 by default)")]


class PlanOptions(SearchOptions, total=False):
    plan: Annotated[GivenPlan | None, Option(forms.PLAN, "FILE",
        "take this stored or edited plan, with its target and sizes unless others are given, and search for none")]


class ExplainOptions(PlanOptions, total=False):
    isl: Annotated[bool, Option(forms.FLAG, None,
        "add domains, accesses, dependences and the schedule", default=False)]
    program: Annotated[bool, Option(forms.FLAG, None,
        "add the tile program, as pseudo-code", default=False)]
    html: Annotated[FileName | None, Option(forms.FILE, "FILE",
        "also write a page with charts, which needs no other file")]


class GraphOptions(TypedDict, total=False):
    """With verify --scheduled, and emit --format graph."""

    capacities: Annotated[Mapping[str, int] | None, Option(forms.CAPACITIES, "MEMORY=BYTES",
        "schedule for a memory of this size, as in UB=65536; the plan stays as it is", "--capacity")]
    fixed_order: Annotated[bool, Option(forms.FLAG, None,
        "have the scheduler keep the tile program's order of operations", default=False)]


class VerifyOptions(PlanOptions, GraphOptions, total=False):
    full: Annotated[bool, Option(forms.FLAG, None,
        "run every tile, however large the kernel", default=False)]
    backend: Annotated[str | None, Option(forms.choice(["c", "triton"]), None,
        "also compile the kernel that `emit` writes in this format, and run it against the source")]
    scheduled: Annotated[bool, Option(forms.FLAG, None,
        "also schedule each core's tile graph, check it, and run all of them", default=False)]
    effort: Annotated[int | None, Option(forms.number("the effort"), "N",
        "of the scheduler (default: 1, the lowest)")]


class UnrollOptions(PlanOptions, GraphOptions, total=False):
    core: Annotated[int, Option(forms.INTEGER, "N",
        "whose share the tile graph is: a cube core with its vector cores, or one coupled core", default=0)]


class PowerOptions(TypedDict, total=False):
    powers_of_two: Annotated[bool, Option(forms.FLAG, None,
        "take no other constants than powers of two", default=False)]


class BlockOptions(TopOptions, PowerOptions, total=False):
    arg: Annotated[Mapping[str, Any] | None, Option(forms.ASSIGNMENTS, "NAME=VALUE",
        "an argument of the launch: 'X=bf16[4096,7168]', n=7168, bias=None; for a block, its author's value")]
    choose: Annotated[Names, Option(forms.NAMES, "BLOCK",
        "a tl.constexpr to choose")]
    grid: Annotated[Formula | Sequence[Formula] | None, Option(forms.FORMULAS, "FORMULA",
        "one axis of the grid, over arguments and blocks, as in 'cdiv(n, BLOCK)'")]
    derive: Annotated[Mapping[str, Formula] | None, Option(forms.ASSIGNMENTS, "NAME=FORMULA",
        "an argument that the host computes from the blocks")]
    require: Annotated[Formula | Sequence[Formula] | None, Option(forms.FORMULAS, "CONDITION",
        "what the blocks must also meet, as in 'BLOCK >= 32'")]
    vary: Annotated[Names, Option(forms.NAMES, "BLOCK",
        "choose it though it changes what is stored, such as partial sums; the host must allow for that")]
    check: Annotated[bool, Option(forms.FLAG, None,
        "have Huawei's compiler confirm each choice", default=False)]


class ConstantOptions(PowerOptions, total=False):
    """With the formats for CATLASS, PyPTO and Triton."""

    block: Annotated[Mapping[str, str] | None, Option(forms.BLOCKS, "LOOP=NAME",
        "for Triton, the constant that holds a loop's tile (default: BLOCK_<LOOP>); none leaves it out")]
# fmt: on


class TileOptions(SearchOptions, TopOptions, ConstantOptions):
    """Those of the command `tile`."""


class EmitOptions(UnrollOptions, TileOptions):
    pass


def entries(*classes: type) -> dict[str, Option]:
    """Return the options of these classes by keyword, each with its flag filled in."""
    options = {name: get_args(hint)[1] for kind in classes for name, hint in kind.__annotations__.items()}
    return {name: o._replace(flag=o.flag or "--" + name.replace("_", "-")) for name, o in options.items()}


OPTIONS = entries(PackingOptions, ExplainOptions, VerifyOptions, EmitOptions, BlockOptions)
