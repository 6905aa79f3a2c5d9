"""Writes the ILP of a plan's bands as a file in free MPS, which any solver can take with nothing else."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import numpy as np

from autotile.errors import InputError
from autotile.model.model import Goal, Model
from autotile.program.joins import result_parts
from autotile.program.program import Point
from autotile.program.splitting import joining_of
from autotile.search.branch_and_bound import BranchAndBound
from autotile.search.branching import Ints
from autotile.search.candidates import Candidates
from autotile.search.exhaustive import enumerate_all
from autotile.search.groups import Group
from autotile.search.joins import with_at_most
from autotile.search.milp import COST_TOLERANCE, MAX_WAVES, Column, Milp, Row
from autotile.search.planner import Planning
from autotile.search.pool import Pool
from autotile.search.solvers import BOX_BUDGET
from autotile.search.tableau import Tableau, tableaux

MAX_CANDIDATES = 1000  # of a group. A convolution's may have 65,536, which make a file of 150 MB
_REACH = 4  # the objective is accurate for tilings that cost up to so many times the optimum
_SMALL = 10_000  # a figure below this is rounded up to a whole number in the file too, since that would show
_LARGEST = 10**18  # solvers take 1e20 for infinity
_MAX_NAME = 80  # characters. SCIP reads 255 in a column's name

_HEADER = f"""\
The tiling of {{kernel}} for {{target}}, as a mixed-integer linear program, written by autotile.
It minimises {{figure}}. The plan has {{value}}.
Each band keeps its structure from the plan, and chooses its tiles, parts and copies:
  bandB.tile.LOOP.MEMORY  is the tile of a loop at one level,
  bandB.parts.LOOP        the parts in which a loop is dealt to cores,
  bandB.copies.BUFFER     the copies of a buffer,
  bandB.groupG.C          1 where candidate C of group G is chosen, which sets those three.
A group leaves out candidates that cannot fit, and keeps the {MAX_CANDIDATES} most promising of the rest.
Products of choices are bounded from below by tangents. So the objective is short by at most
{COST_TOLERANCE + 1 / MAX_WAVES:.1%}, for a band that costs up to {_REACH} times its optimum."""


def mps_text(planning: Planning) -> str:
    """Return the file for the best plan's bands. If that plan is optimal, the file's optimum is its figure."""
    if planning.figure > _LARGEST:
        raise InputError(
            f"the plan's {planning.goal} come to {planning.figure:.1e}, and MPS holds up to {_LARGEST:.0e}"
        )
    columns: dict[str, Column] = {}
    rows: dict[str, Row] = {}
    objective: dict[str, float] = {}
    for band, model, figure in _bands(planning):
        milp, optimum = _program(band, model, planning.goal, figure)
        if optimum < _SMALL:
            milp.columns["rounded"] = Column(integer=True)
            milp.rows["rounding"] = Row({"figure": optimum, "rounded": -1}, "<=", 1e-6)
        objective |= {f"{band}.rounded": 1} if optimum < _SMALL else {f"{band}.figure": optimum}
        columns |= {f"{band}.{name}": column for name, column in milp.columns.items()}
        for name, row in milp.rows.items():
            rows[f"{band}.{name}"] = row._replace(coefficients={f"{band}.{k}": c for k, c in row.coefficients.items()})
    kernel, target = _name(planning.source.name), _name(planning.target.name)
    meaning = "modelled cycles" if planning.goal == "cycles" else "the bytes that cross DDR"
    header = _HEADER.format(kernel=kernel, target=target, figure=meaning, value=planning.figure)
    sections = _sections(planning.goal, objective, columns, rows)
    return "\n".join([*(f"* {line}" for line in header.splitlines()), f"NAME {kernel}", *sections, "ENDATA"])


def _name(text: str) -> str:
    """Return a user's name as one short word that means nothing to a reader of MPS. Distinct names stay distinct."""
    word = quote(text, safe="", errors="backslashreplace")
    return word if len(word) <= _MAX_NAME else f"{word[:_MAX_NAME]}~{zlib.crc32(word.encode()):08x}"


def _bands(planning: Planning) -> Iterator[tuple[str, Model, int]]:
    """Yield each band's name, model and figure. They are numbered as in the plan, where clearing is inside a band."""
    number = 0
    for whole in (band.solutions[0] for band in planning.bands):
        for place, (solution, beside) in enumerate(whole.in_order()):
            model, role = solution.model, joining_of(solution.model.program)
            if role == "join" or (role and not whole.beside):  # the bands beside it are sized for the plan's parts
                model = with_at_most(model, max(result_parts(model.program, solution.point).values()))
            clears = beside is not None and beside.role == "clear"
            yield f"band{number}.clearing{place}" if clears else f"band{number}", model, solution.figure
            number += not clears


def _program(band: str, model: Model, goal: Goal, figure: int) -> tuple[Milp, int]:
    """Return the program of a band's structure, with columns that name the choices, and the unit of its `figure`."""
    # A search of this structure alone finds the optimum, and the points that only the exact check rules out.
    pool, sides = Pool([model], goal, 1, figure), list(tableaux(model, Candidates(), goal))
    for side in sides:
        if side.factors:
            BranchAndBound(side, pool).run(BOX_BUDGET)
        else:
            enumerate_all(side, pool)
    if not (best := pool.worst):
        raise InputError(f"the search could not reach the tiles of {band}, so it has no ILP; plan it anew")
    tableau, choice = next((side, choice) for side in sides if (choice := _choice(side.groups, best.point)) is not None)
    tableau = _fitting(tableau, choice)
    milp = Milp(tableau, unit := max(best.figure, 1), _REACH)
    for place, group in enumerate(tableau.groups):
        for name, values in _decisions(model, group):
            milp.columns[name] = Column(float(values.min()), float(values.max()))
            if values.min() < values.max():
                picked = dict(zip(milp.binaries[place], values.tolist(), strict=True))
                milp.rows[f"{name}.is"] = Row(picked | {name: -1}, "==", 0)
    for number, point in enumerate(pool.unplaced):
        if unplaced := _choice(tableau.groups, point):
            milp.rows[f"unplaced{number}"] = milp.excluding(unplaced)
    return milp, unit


def _fitting(tableau: Tableau, best: Sequence[int]) -> Tableau:
    """Drop the candidates that fit in no tiling. Of too many others, keep the best one and the lowest bounds."""
    least = [factor.least().at([0]) for factor in tableau.factors]
    for place, factor in enumerate(tableau.factors):
        others = math.prod(least[:place] + least[place + 1 :], start=tableau.ones())
        bounds = tableau.across(others, factor.everywhere())
        bounds[best[place]] = -1
        kept = np.argsort(bounds, kind="stable")[: min(np.isfinite(bounds).sum(), MAX_CANDIDATES)]
        tableau = tableau.keeping(place, np.sort(kept))
    return tableau


def _choice(groups: Sequence[Group], point: Point) -> list[int] | None:
    """Return each group's candidate at a point, or None if one lacks it."""
    matches = [
        np.all([np.equal(column.T, point[v]).all(axis=1) for v, column in g.columns.items()], axis=0) for g in groups
    ]
    return [int(found.argmax()) for found in matches] if all(found.any() for found in matches) else None


def _decisions(model: Model, group: Group) -> Iterator[tuple[str, Ints]]:
    """Yield the name of each tile, number of parts and number of copies in a group, with its candidates' values."""
    count = len(model.loops)
    for variable, column in group.columns.items():
        if variable < count:
            for level, values in zip(model.program.levels, column, strict=True):
                yield f"tile.{_name(model.loops[variable].name)}.{_name(level)}", values
        elif variable - count in model.program.shared:
            yield f"parts.{_name(model.loops[variable - count].name)}", column[0]
        for buffer in (name for name, of_buffer in model.copies.variable.items() if of_buffer == variable):
            yield f"copies.{_name(buffer)}", column[0]


def _sections(
    goal: str, objective: dict[str, float], columns: dict[str, Column], rows: dict[str, Row]
) -> Iterator[str]:
    yield from ("ROWS", f" N {goal}", *(f" {'E' if row.sense == '==' else 'L'} {name}" for name, row in rows.items()))
    entries: dict[str, list[str]] = {name: [] for name in columns}
    for name, coefficients in [(goal, objective), *((name, row.coefficients) for name, row in rows.items())]:
        for column, coefficient in coefficients.items():
            entries[column].append(f" {column} {name} {coefficient:.12g}")
    yield "COLUMNS"
    for integer, marker in ((True, "INTORG"), (False, "INTEND")):
        yield f" MARKER 'MARKER' '{marker}'"
        for name in (name for name, column in columns.items() if column.integer == integer):
            yield from entries[name] or [f" {name} {goal} 0"]
    yield from ("RHS", *(f" RHS {name} {row.bound:.12g}" for name, row in rows.items() if row.bound), "BOUNDS")
    for name, (lower, upper, integer) in columns.items():
        if lower:
            yield f" LO BOUND {name} {lower:.15g}" if lower > -math.inf else f" FR BOUND {name}"
        if upper < math.inf or integer:  # some readers take an integer with no bound for a binary
            yield f" UP BOUND {name} {upper:.15g}" if upper < math.inf else f" PL BOUND {name}"
