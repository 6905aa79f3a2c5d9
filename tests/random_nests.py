"""Small random nests of integers: imperfect, triangular, decreasing, guarded, with reductions and cycles."""

import random

import numpy as np

SIZE = 24
RANKS = {"A": 2, "B": 2, "C": 2, "U": 1, "V": 1, "W": 1}


def random_nest(seed):
    """Low seeds of each four are tame, so that fusion is reached as often as recurrences are."""
    rng = random.Random(seed)
    wild = (0.03, 0.1, 0.25, 0.5)[seed % 4]
    extents = dict(zip("ijk", (rng.choice([1, 4, 5, 6]) for _ in "ijk"), strict=True))
    counter = iter(range(100))

    def subscript(loops, name):
        if name is None:
            return str(rng.randrange(3))
        if rng.random() > wild:
            return name
        other = rng.choice(loops)
        forms = [f"{name} + 1", f"{name} + 2", f"{name} + {other}", f"2 * {name}", f"{name} // 2", f"{name} % 3"]
        return rng.choice([*forms, f"8 - {name}", "1", f"{name} + 1"])

    def element(loops, tensors):
        tensor = rng.choice(tensors)
        rank = RANKS.get(tensor, 0)
        names = [*rng.sample(loops, min(rank, len(loops))), None, None][:rank]
        if rng.random() > wild:
            names.sort(key=str)
        return f"{tensor}[{', '.join(subscript(loops, name) for name in names)}]" if rank else tensor

    def statement(loops, scalars):
        target = element(loops, [*RANKS, *scalars, *scalars])
        others = [t for t in (*RANKS, *scalars) if t != target.split("[")[0] or rng.random() < wild]
        value = rng.choice([" + ", " - ", " * "]).join(element(loops, others) for _ in range(rng.randint(1, 2)))
        value = rng.choice([f"({value}) % 101"] * 5 + ["0", "7"])
        missing = any(name not in target for name in loops)
        forms = [f"{target} += {value}"] * 2 + [f"{target} = max({target}, {value})"]
        return rng.choice(forms) if rng.random() < (1 - wild if missing else 0.2) else f"{target} = {value}"

    def block(loops, scalars):
        lines = []
        for _ in range(rng.randint(1, 2) + (not loops)):
            free = [name for name in "ijk" if name not in loops]
            if loops and rng.random() < 0.2:
                name = f"s{next(counter)}"
                lines.append(f"{name}: i32 = {rng.choice(['0', element(loops, list(RANKS))])}")
                scalars = [*scalars, name]
            if free and rng.random() < (0.95, 0.7, 0.25)[len(loops)]:
                name = rng.choice(free) if rng.random() < wild else free[0]
                n = extents[name]
                odd = [
                    f"1, {n + 1}",
                    f"{n}, 0, -1",
                    f"0, {n + 2}, 2",
                    *(r for o in loops for r in (f"{o} + 1", f"{o}, 7, 2")),
                ]
                lines.append(f"for {name} in range({rng.choice(odd) if rng.random() < wild else n}):")
                lines += [f"    {line}" for line in block([*loops, name], scalars)]
            elif loops and rng.random() < wild / 2:
                a, b = rng.choice(loops), rng.choice(loops)
                test = rng.choice([f"{a} > 1", f"{a} % 2 == 0", f"{a} <= {b}", f"{a} == {b}", f"X[{a}] > 2"])
                lines += [f"if {test}:", f"    {statement(loops, scalars)}"]
            else:
                lines.append(statement(loops, scalars))
        return lines

    shapes = {name: (SIZE,) * rank for name, rank in (RANKS | {"X": 1}).items()}
    parameters = ", ".join(f"{name}: i32{list(shape)}" for name, shape in shapes.items())
    body = [*block([], []), "W[23] = W[22]"]
    values = np.random.default_rng(seed)
    arrays = {name: values.integers(0, 6, shape).astype(object) for name, shape in shapes.items()}
    return "\n    ".join([f"def nest({parameters}):", *body]) + "\n", arrays
