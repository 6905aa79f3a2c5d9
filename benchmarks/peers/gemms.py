"""Runs every mapper on every GEMM, and holds autotile to its targets."""

from __future__ import annotations

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from autotile.report.tables import table
from benchmarks.peers.environments import ACCELFORGE, ZIGZAG
from benchmarks.peers.problems import Answer, Problem
from benchmarks.peers.worker import Mapper, PeerError

OURS, BRUTE_FORCE = "autotile", "brute force"
LEAST_SPEED_UP = {ACCELFORGE.name: 25, ZIGZAG.name: 10}  # at the median, on one buffer

Results = dict[Problem, dict[str, Answer]]


def run(mappers: Mapping[str, Mapper], problems: Sequence[Problem], rounds: int) -> tuple[Results, list[str]]:
    """The quickest answer of each mapper, and the failures. They take turns, so that a slow spell hits them alike."""
    results: Results = {problem: {} for problem in problems}
    failures: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    # Shapes that are not scored go first, and take the lazy imports and the compiling.
    for problem in [Problem(720, 656, 784, False), Problem(720, 656, 784, True), *list(problems) * rounds]:
        print(place(problem), file=sys.stderr)
        answers = results.get(problem, {})
        for name, mapper in mappers.items():
            try:
                answer = mapper(problem)
                answers[name] = min(answer, answers.get(name, answer), key=lambda given: given.cpu_s)
            except PeerError as error:
                if problem in results:
                    failures[name, str(error)][place(problem)] = None
    return results, [
        f"{name} has no answer for {', '.join(places) if len(places) < len(results) else 'any GEMM'}: {cause}"
        for (name, cause), places in failures.items()
    ]


def place(problem: Problem) -> str:
    return f"{problem.shape} on {'the cube' if problem.cube else 'one buffer'}"


def by_machine(results: Results) -> dict[str, Results]:
    titles = {"One 512 KiB buffer": False, "Cube: L1, L0A, L0B and L0C": True}
    return {title: {p: a for p, a in results.items() if p.cube == cube and OURS in a} for title, cube in titles.items()}


def lines(results: Results) -> Iterator[str]:
    for title, found in by_machine(results).items():
        peers = [name for name in (BRUTE_FORCE, *LEAST_SPEED_UP) if any(name in answers for answers in found.values())]
        headings = [f">{name} {column}" for name in peers for column in ("bytes", "s")]
        rows = [[problem.shape, *_cells(answers, peers)] for problem, answers in found.items()]
        yield f"{title}. In brackets, a peer's figure over autotile's."
        yield from table(["M x N x K", f">{OURS} bytes", f">{OURS} s", *headings], rows)
        yield ""
        for name in peers:
            pairs = [(answers[OURS], answers[name]) for answers in found.values() if name in answers]
            more = statistics.geometric_mean(theirs.ddr_bytes / ours.ddr_bytes for ours, theirs in pairs)
            slower = [theirs.cpu_s / ours.cpu_s for ours, theirs in pairs]
            ties = sum(_tied(ours, theirs) for ours, theirs in pairs)
            yield (
                f"{name}: the same bytes on {ties} of {len(pairs)}, {more:.3f}x in geometric mean; "
                f"CPU time {statistics.median(slower):.1f}x in the median, at least {min(slower):.1f}x"
            )
        yield ""


def _tied(ours: Answer, theirs: Answer) -> bool:
    return abs(theirs.ddr_bytes - ours.ddr_bytes) <= theirs.rounding


def _cells(answers: Mapping[str, Answer], peers: Sequence[str]) -> Iterator[object]:
    ours = answers[OURS]
    yield from (ours.ddr_bytes, f"{ours.cpu_s:.3f}")
    for theirs in map(answers.get, peers):
        yield f"{theirs.ddr_bytes:,} ({theirs.ddr_bytes / ours.ddr_bytes:.2f})" if theirs else "-"
        yield f"{theirs.cpu_s:.3f} ({theirs.cpu_s / ours.cpu_s:.1f})" if theirs else "-"


def misses(results: Results) -> Iterator[str]:
    for problem, answers in results.items():
        if not (ours := answers.get(OURS)):
            yield f"{place(problem)}: {OURS} has no plan"
            continue
        for name, theirs in answers.items():
            if theirs.ddr_bytes < ours.ddr_bytes and not _tied(ours, theirs):
                yield (
                    f"{place(problem)}: {name} moves {theirs.ddr_bytes:,} B with {theirs.mapping}, "
                    f"and {OURS} {ours.ddr_bytes:,} B with {ours.mapping}"
                )
    plain = [answers for problem, answers in results.items() if not problem.cube and OURS in answers]
    for name, least in LEAST_SPEED_UP.items():
        ratios = [answers[name].cpu_s / answers[OURS].cpu_s for answers in plain if name in answers]
        if ratios and (median := statistics.median(ratios)) < least:
            yield f"on one buffer {OURS} is {median:.1f} times as fast as {name} at the median, not {least}"
