"""Asks the planner at some sizes. Each answer nominates a key, and seeds for its bands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from msgspec import structs

from autotile.dynamic.band import Launch, SymbolicBand
from autotile.dynamic.forms import Form, Key
from autotile.dynamic.readings import Readings, Spelling
from autotile.dynamic.sampling import Sizes, corners, leaning_large
from autotile.dynamic.seeds import Recipe, Seed
from autotile.errors import Error, Infeasible
from autotile.ir.space import PLAIN, Space
from autotile.model.block_stores import store_cuts
from autotile.program.build import check_band_order
from autotile.report.band_names import sizes_text
from autotile.report.diagnosis import explained
from autotile.search.attempts import Experience
from autotile.search.planner import Planning, cutoff_to_beat, plan_kernel, renames
from autotile.search.pool import Solution
from autotile.search.solvers import Solver
from autotile.search.stagings import distinct_forms

_ANCHORS = (48, 100, 200)  # for one range, for two, and for more
_IF_EMPTY = 8  # for a case of sizes at 0, which has only one key
_ON_CUBE = 24  # at most. Each takes longer there, and more gain little

_Ones = tuple[str, ...]  # sizes that are 1


class Candidate(NamedTuple):
    """A seed for each band of a key."""

    key: Key
    seeds: tuple[Seed, ...]


class Safe(NamedTuple):
    """The fallback seeds of a key. For each band, one of them is proved to fit at every size."""

    candidates: tuple[Candidate, Candidate]
    least_ub_bytes: int


class Anchors:
    def __init__(self, launch: Launch, solver: Solver) -> None:
        self.launch, self.solver = launch, solver
        ranges = launch.ranges
        # Sizes are sampled by their logarithms. No formula reads one that is 0, so 1 stands for it.
        self.box = [range(1, 2) if name in ranges.zeros else ranges.running[name] for name in ranges.names]
        self.varying = max(len(self.box) - len(ranges.zeros), 1)
        self.solved: list[tuple[Sizes, Key, list[Solution]]] = []
        self.failures: list[Error] = []
        self.readings = cache(partial(Readings, ranges, launch.target, launch.space))
        self._recipes: dict[Form, Recipe | None] = {}

    def solve_largest(self) -> None:
        """Raise unless some key fits at every size."""
        for sizes, key in self._plainest():
            if self.safe(key) or self.safe(self._gathered(sizes, key)):
                self._recipes.clear()  # their buffers stack lower once there are more examples
                return
        if self.failures:
            raise self.failures[0]
        for _, key, _ in self.solved:
            if least := self.readings(())[key[0].spelling].least:
                raise Infeasible(f"the pins suit only sizes from {sizes_text(least)} on; start the range there")
        most = sizes_text(self._named(tuple(values[-1] for values in self.box)))
        raise Infeasible(f"no tiles can be proved to fit at every size up to {most}; narrow the ranges, or pin less")

    def _plainest(self) -> Iterator[tuple[Sizes, Key]]:
        """Nominate the plainest structure at the largest sizes. That may rest on them, so then fusion's for all."""
        space, largest = self.launch.space, tuple(values[-1] for values in self.box)
        plain = space.ruling(defaults=space.rules.defaults.over(structs.replace(PLAIN, skip_tiles=False)))
        for sizes in (largest, tuple(values[-2:][0] for values in self.box)):  # only unaligned rows can be dense
            yield from [(sizes, key)] if (key := self._solve(sizes, plain)) else ()
        pins = space.pins
        if self.solved and not (pins.fix or pins.names or pins.dense or pins.mixed or pins.cut is not None):
            for programs in self.readings(())[()].ever_finer(space):
                key = tuple(Form.of(program, n, (), ()) for n, program in enumerate(programs))
                self.solved.append((largest, key, []))
                yield largest, key

    def _gathered(self, sizes: Sizes, key: Key) -> Key:
        """Return the key, with each loop that could leave a core less than a block dealt in parts. One part is safe."""
        forms = []
        for form, recipe in zip(key, self.recipes(key) or (), strict=False):
            loops = recipe.band.loops
            cut = (loops[cut.loop] for _, cuts in store_cuts(recipe.program) for cut in cuts)
            forms.append(form.dealing(loop.name for loop in cut if loop.kind == "parallel"))
        if len(forms) < len(key) or tuple(forms) == key:
            return key
        self.solved += [(sizes, tuple(forms), solutions) for _, solved, solutions in self.solved if solved == key][:1]
        return tuple(forms)

    def solve_samples(self) -> None:
        count, ends = _ANCHORS[min(self.varying, len(_ANCHORS)) - 1], corners(self.box)
        if self.launch.ranges.zeros:
            count, ends = _IF_EMPTY, ends[-1:]
        elif any(solution.model.program.matrix for _, _, solutions in self.solved for solution in solutions):
            count = min(count, _ON_CUBE)
        for sizes in dict.fromkeys([*leaning_large(self.box, count), *ends]):
            self._solve(sizes, self.launch.space)
        self._nominate_unions()

    def _nominate_unions(self) -> None:
        """Where keys differ only in the loops that they deal in parts, one that deals them all may serve for all."""
        dealt: dict[Key, list[set[str]]] = {}
        families = [tuple(form.undealt for form in key) for _, key, _ in self.solved]
        anywhere = {loop for _, key, _ in self.solved for form in key for loop in form.mapping.parts}
        for family, (_, key, _) in zip(families, self.solved, strict=True):
            for loops, form in zip(dealt.setdefault(family, [set() for _ in key]), key, strict=True):
                loops.update(form.mapping.parts, anywhere.intersection(form.mapping.layout.dense_row[:1]))
        for family, (sizes, key, solutions) in zip(families, self.solved.copy(), strict=True):
            if (union := tuple(map(Form.dealing, family, dealt[family]))) != key:
                self.solved.append((sizes, union, solutions))

    def _named(self, sizes: Sizes) -> dict[str, int]:
        ranges = self.launch.ranges
        return dict(zip(ranges.names, sizes, strict=True)) | dict.fromkeys(ranges.zeros, 0)

    def _solve(self, sizes: Sizes, space: Space) -> Key | None:
        """Nominate the keys of the plainest form that fits, and of each that beats all before. Return the first."""
        named, target = self._named(sizes), self.launch.target
        ones = tuple(name for name, size in named.items() if size == 1)
        # A loop of one iteration leaves the buffers, so a key for just that case may do far better.
        subsets = [subset for n in range(len(ones) + 1) for subset in itertools.combinations(ones, n)]
        readings = {subset: self.readings(subset) for subset in subsets}
        spellings = dict.fromkeys(spelling for each in readings.values() for spelling in each.to_try)
        kernel, experience = self.launch.ranges.read(named), Experience()
        keys, failures, best = list[Key](), list[Error](), math.inf
        for form in distinct_forms(kernel, target, spellings, space.rules.without_rewrites):
            if not (served := {s: like for s, each in readings.items() if (like := each.like(form)) is not None}):
                continue
            try:
                most = cutoff_to_beat(best, renames(form))
                found = plan_kernel(kernel, target, space, self.solver, analysis=form, experience=experience, most=most)
            except Error as error:
                failures.append(error)
                continue
            keys, best = keys + self._nominated(sizes, found, served), found.figure
        if failures and not keys:
            self._failed(named, failures[0])
        return keys[0] if keys else None

    def _failed(self, named: dict[str, int], error: Error) -> None:
        if isinstance(error, Infeasible):  # only the first failure is ever shown
            error = Infeasible(f"at {sizes_text(named)}, {error if self.failures else explained(error)}")
        elif not self.solved:
            raise error
        self.failures.append(error)  # a pin may name what the kernel lacks at this size

    def _nominated(self, sizes: Sizes, planning: Planning, served: dict[_Ones, Spelling]) -> list[Key]:
        cases = list(served.items())
        solutions = [band.solutions[0] for band in planning.bands]
        programs = list(enumerate(solution.model.program for solution in solutions))
        if all(not p.stages and len(p.matrix or ()) == len(p.band.loops) > 0 for _, p in programs):
            cases = cases[:1]  # the cube pads a loop of one iteration, and has no other to take in its place
        keys = [tuple(Form.of(program, n, ones, spelling) for n, program in programs) for ones, spelling in cases]
        self.solved += [(sizes, key, solutions) for key in keys]
        return keys

    def recipes(self, key: Key) -> list[Recipe] | None:
        """Return a recipe for each band, or None if the key is not a legal schedule at every size."""
        try:
            reading = self.readings(key[0].ones)[key[0].spelling]
            listed = [name for form in key for name in form.mapping.statements]
            if sorted(listed) != sorted(statement.name for statement in reading.analysis.statements):
                return None
            check_band_order(reading.analysis, [form.mapping for form in key])
            for form in (form for form in key if form not in self._recipes):
                self._recipes[form] = None
                examples = [found[form.index] for _, solved, found in self.solved if found and form in solved]
                band = SymbolicBand(self.launch, reading, form, examples)
                if all(band.program.levels == each.model.program.levels for each in examples[:1]):
                    self._recipes[form] = Recipe(band)
        except Error as error:
            self.failures.append(error)
            return None
        found = [self._recipes[form] for form in key]
        return [recipe for recipe in found if recipe] if all(found) else None

    def safe(self, key: Key) -> Safe | None:
        found = []
        for recipe in self.recipes(key) or ():
            proofs = ((*pair, room) for pair in recipe.last_resorts() if (room := recipe.least_room(pair[1])))
            found.append(next(proofs, None))
        proved = [proof for proof in found if proof]
        if len(proved) < len(key):
            return None
        most, least, rooms = zip(*proved, strict=True)
        return Safe((Candidate(key, most), Candidate(key, least)), max(rooms))

    def candidates(self) -> Iterator[tuple[Sizes, Candidate]]:
        """Yield each candidate with the sizes that it came from."""
        for sizes, key, solutions in self.solved:
            if not solutions:
                yield from ((sizes, each) for each in safe.candidates) if (safe := self.safe(key)) else ()
                continue
            pairs = zip(self.recipes(key) or (), solutions, strict=False)
            for seeds in zip(*(recipe.seeds(solution) for recipe, solution in pairs), strict=True):
                yield sizes, Candidate(key, seeds)
