"""Small graphs against brute force that shares nothing with the scheduler. Every tile has one byte."""

import functools
import itertools
import os
import random

import pytest

import autotile

SEEDS = range(int(os.environ.get("AUTOTILE_FUZZ", 20)))
SAVE, RELOAD = 2, 1


def random_ops(seed, count):
    """(inputs, pipe, cycles) for each operation; operation k writes tile k."""
    rng = random.Random(seed)
    ops = [((), "MTE2", rng.randint(1, 3)) for _ in range(2)]
    while len(ops) < count:
        inputs = tuple(rng.sample(range(len(ops)), rng.choice([0, 1, 2, 2, 2])))
        ops.append((inputs, rng.choice(["VECTOR", "SCALAR"]) if inputs else "MTE2", rng.randint(1, 3)))
    return ops


def scheduled(ops, capacity, goal):
    tensors = [{"name": f"t{k}", "memory": "UB", "shape": [1], "dtype": "u8"} for k in range(len(ops))]
    listed = [
        {"name": f"o{k}", "kind": "add" if inputs else "copy_in", "pipe": pipe, "cycles": cycles, "outputs": [f"t{k}"]}
        | {"inputs": [f"t{j}" for j in inputs] or ["g"]}
        for k, (inputs, pipe, cycles) in enumerate(ops)
    ]
    paths = {"UB->DDR": {"pipe": "MTE3", "rate": 1 / SAVE}, "DDR->UB": {"pipe": "MTE2", "rate": 1 / RELOAD}}
    tensors.append({"name": "g", "memory": "DDR", "shape": [1], "dtype": "u8"})
    result = autotile.schedule(
        {"capacities": {"UB": capacity}, "paths": paths, "tensors": tensors, "ops": listed}, goal=goal
    )
    assert result.status == "optimal"
    return result


def subsets(items):
    return [frozenset(chosen) for n in range(len(items) + 1) for chosen in itertools.combinations(items, n)]


def needed(ops, done):
    return {j for k, (inputs, _, _) in enumerate(ops) if k not in done for j in inputs}


def ready(ops, done):
    return [k for k, (inputs, _, _) in enumerate(ops) if k not in done and done >= set(inputs)]


@pytest.mark.parametrize("seed", SEEDS)
def test_least_peak(seed):
    ops = random_ops(seed, 11)

    @functools.cache
    def least(done):
        return min((max(len(needed(ops, done) & done) + 1, least(done | {k})) for k in ready(ops, done)), default=0)

    assert scheduled(ops, 20, "memory").peak_bytes == least(frozenset())


@pytest.mark.parametrize("seed", SEEDS)
def test_least_traffic(seed):
    ops = random_ops(seed, 11)

    @functools.cache
    def least(done, resident, in_ddr):
        costs = []
        for k in ready(ops, done):
            operands, later = {k, *ops[k][0]}, needed(ops, done | {k})
            for victims in subsets(resident - operands):
                if len(kept := resident - victims | operands) <= 3:
                    moved = len(victims - in_ddr) + len(operands - resident - {k})
                    costs.append(moved + least(done | {k}, kept & later, (in_ddr | victims) & later | loads))
        return min(costs, default=0)

    loads = frozenset(k for k, op in enumerate(ops) if not op[0])
    assert scheduled(ops, 3, "traffic").spill_bytes == least(frozenset(), frozenset(), loads)


@pytest.mark.parametrize("seed", SEEDS)
def test_fewest_cycles(seed):
    """Cycle by cycle: drop any clean tiles, and start anything on any idle pipe."""
    ops = random_ops(seed, 7)
    loads = frozenset(k for k, op in enumerate(ops) if not op[0])
    states, time = {(frozenset(), frozenset(), loads, frozenset())}, 0
    seen = set(states)
    while not any(len(done) == len(ops) for done, *_ in states):
        following = set()
        for done, resident, in_ddr, running in states:
            busy = {tile for _, kind, k, _ in running for tile in ({k, *ops[k][0]} if kind == "run" else {k})}
            arriving = {k for _, kind, k, _ in running if kind != "save"}
            for dropped in subsets(resident & in_ddr - busy):
                held = resident - dropped
                options = [
                    (ops[k][1], "run", k, ops[k][2]) for k in ready(ops, done) if held - arriving >= set(ops[k][0])
                ]
                options += [
                    ("MTE2", "reload", k, ops[k][2] if k in loads else RELOAD) for k in needed(ops, done) & done - held
                ]
                options += [("MTE3", "save", k, SAVE) for k in held - arriving - in_ddr]
                idle = [option for option in options if option[0] not in {task[0] for task in running}]
                for started in subsets(idle):
                    now = held | {k for _, _, k, _ in started}
                    if len({task[0] for task in started}) < len(started) or len(now) > 3:
                        continue
                    tasks = [(pipe, kind, k, left - 1) for pipe, kind, k, left in running | started]
                    ended = done | {k for _, kind, k, left in tasks if kind == "run" and not left}
                    saved = in_ddr | {k for _, kind, k, left in tasks if kind == "save" and not left}
                    tasks = frozenset(task for task in tasks if task[3])
                    following.add((ended, now & (needed(ops, ended) | {task[2] for task in tasks}), saved, tasks))
        states, time = following - seen, time + 1
        seen |= states
    assert scheduled(ops, 3, "cycles").cycles == time
