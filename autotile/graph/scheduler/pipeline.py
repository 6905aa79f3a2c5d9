"""The whole pass: checks, dependences, a choice of cores, the search, and the report."""

from __future__ import annotations

from collections.abc import Callable

from autotile.errors import Infeasible
from autotile.graph.machine import Machine
from autotile.graph.records import Graph
from autotile.graph.schedule import Goal, Schedule
from autotile.graph.scheduler import budget as costs
from autotile.graph.scheduler.bounds import least_cycles, least_peak
from autotile.graph.scheduler.budget import Budget
from autotile.graph.scheduler.building import Builder, check_sizes
from autotile.graph.scheduler.cores import Deal, Tasks, neighbours
from autotile.graph.scheduler.dependences import dependences
from autotile.graph.scheduler.local_search import Key, LocalSearch
from autotile.graph.scheduler.report import report
from autotile.graph.scheduler.search import EXACT, Result, Search

_EVERY_DEAL = 4  # with at most so many tasks, a small graph is searched on each choice of cores


def schedule_graph(
    graph: Graph, machine: Machine, goal: Goal, effort: int, fuse: bool, progress: Callable[[float], None]
) -> Schedule:
    """Effort 1 only tries a few orders. `progress` is told the share of the budget that is spent."""
    order = dependences(graph)
    check_sizes(graph, machine)
    builder = Builder(graph, machine, order, gated=goal == "memory")
    total = costs.steps_for(effort, len(order.real))
    budget = Budget(total, lambda _: progress(min(1.0, 1 - budget.left / max(1, total))))
    tasks = Tasks(builder, fuse)
    try:
        best = _over_cores(tasks, goal, budget)
    except Infeasible:
        if not tasks.pairs:
            raise
        best = _over_cores(Tasks(builder, fuse=False), goal, budget)  # a fused move cannot read a spilled accumulator
    return report(best.timeline, order, goal, best.bound)


def _over_cores(tasks: Tasks, goal: Goal, budget: Budget) -> Result:
    if not tasks.free:
        return Search(tasks.problem(()), goal).run(budget)
    if len(tasks.builder.order) <= EXACT and len(tasks.free) <= _EVERY_DEAL:
        results, deals = [], tasks.every_deal()
        for done, deal in enumerate(deals):
            try:
                results.append(Search(tasks.problem(deal), goal).run(budget.part(1 / (len(deals) - done))))
            except Infeasible:
                if done == len(deals) - 1 and not results:
                    raise
        best = min(results, key=lambda result: (result.key, -len(result.timeline.problem.fused)))
        return best._replace(bound=min(result.bound for result in results))

    result = Search(tasks.problem(_good_deal(tasks, goal, budget.part(0.25))), goal).run(budget)
    if goal == "memory" and not result.timeline.problem.fused:
        return result  # the peak is summed over the cores
    # The search's own bound holds only for this deal.
    plain = tasks.builder.build({}, {})
    if goal != "cycles":
        return result._replace(bound=0 if goal == "traffic" else least_peak(plain, range(len(plain.steps))))
    fusable = {k for pair in tasks.pairs for k in (pair.first, pair.second)}
    return result._replace(bound=least_cycles(plain, pooled=True, fusable=fusable))


def _good_deal(tasks: Tasks, goal: Goal, budget: Budget) -> Deal:
    """The first deals, improved by local search."""
    judged: dict[Deal, Key] = {}

    def judge(deal: Deal) -> Key:
        if deal not in judged:
            problem = tasks.problem(deal)
            judged[deal] = (*LocalSearch(problem, goal).start(Budget(0))[1][0].key, -len(problem.fused))
            budget.spend(costs.DEAL * len(tasks.builder.order))
        return judged[deal]

    deals = tasks.first_deals()
    best = deals[0] if len(deals) == 1 and budget.left <= 0 else min(deals, key=judge)
    others = neighbours(best)
    while budget.left > 0 and (deal := next(others, None)):
        if judge(deal) < judge(best):
            best, others = deal, neighbours(deal)
    return best
