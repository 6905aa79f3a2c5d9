"""The answer for one launch: configurations, best first, and what there is to say about them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct, to_builtins

from autotile.backends.triton.configs import MOST_PROGRAMS
from autotile.blocking.reasons import costly_forms, named, of_given_blocks, overflow
from autotile.blocking.roles import Meaning
from autotile.blocking.search import Config, Search
from autotile.blocking.steps import TYPICAL
from autotile.errors import Infeasible
from autotile.frontends.triton.launch import Launch
from autotile.frontends.triton.symbols import atoms
from autotile.json_text import json_lines
from autotile.targets.schema import Target


class Blocks(Struct, frozen=True):
    """What `blocks` found. It is also the sequence of its `configs`, and `str()` gives the command's text."""

    configs: Sequence[Config]  # best first
    roles: dict[str, str]  # by block, what its value must be if the result is to stay the same
    notes: Sequence[str]

    def __getitem__(self, place: int) -> Config:
        return self.configs[place]

    def __iter__(self) -> Iterator[Config]:
        return iter(self.configs)

    def __len__(self) -> int:
        return len(self.configs)

    @property
    def remarks(self) -> list[str]:
        return [*(f"{name} {role}." for name, role in self.roles.items()), *self.notes]

    def to_json(self) -> str:
        return json_lines(to_builtins(self.configs))

    def __str__(self) -> str:
        comments = (f"# {line}" for remark in self.remarks for line in remark.replace("\0", " ").splitlines())
        fields = ((each.blocks | {"multibuffer": each.multibuffer}, each.cycles) for each in self.configs)
        configs = (f"    triton.Config({values!r}),  # {cycles:,} modelled cycles" for values, cycles in fields)
        return "\n".join([*comments, "configs = [", *configs, "]"])


def choose(
    launch: Launch, target: Target, count: int, varied: Collection[str], powers_of_two: bool, chip: str | None
) -> Blocks:
    """With a `chip`, the compiler confirms each choice for it."""
    search = Search(meaning := Meaning(launch, varied), target, powers_of_two)
    notes = [*of_given_blocks(search), *costly_forms(search.form(meaning.traced).body)]
    if any(atoms(loop.trips, "data") for loop in meaning.traced.trace.loops.values()):
        notes.append(f"The cycles take a length that is read from a tensor to be {TYPICAL:,}.")
    if chip:
        from autotile.blocking.confirming import confirmed

        options, refusals = confirmed(search, count, chip)
        notes += refusals
    else:
        options = search.best(count)
    if not options:
        raise Infeasible("\n".join([*_why_none(search), *costly_forms(search.form(meaning.traced).body)]))
    configs = [Config(option.blocks, option.multibuffer, option.cycles) for option in options]
    return Blocks(configs, {name: str(role) for name, role in meaning.roles.items()}, list(dict.fromkeys(notes)))


def _why_none(search: Search) -> Iterator[str]:
    meaning = search.meaning
    roles = [f"{name} {role}." for name, role in meaning.roles.items() if role.kind != "free"]
    limit = f"a grid has at most {MOST_PROGRAMS:,} programs"
    if smallest := search.smallest(1):
        variant = meaning.variant(blocks := smallest[0].blocks)
        assert variant
        first, *rest = overflow(search.form(variant), blocks, smallest[0].multibuffer)
        yield from (f"no blocks fit. At {named(blocks)}, {first}", *rest)
        yield from [f"Smaller blocks are left out, since {limit}: let each loop over several."] * bool(
            search.over_the_grid
        )
    elif search.over_the_grid:
        yield f"the blocks need at least {search.over_the_grid:,} programs, and {limit}: let each loop over several."
    else:
        conditions = " and ".join(meaning.traced.trace.required.values()) or "the grid"
        yield f"no blocks keep the result and meet {conditions}."
    yield from roles
