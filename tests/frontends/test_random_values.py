"""Random expressions of all types, planned and simulated, against plain Python."""

import os
import random
from functools import partial

import numpy as np
import pytest

from autotile.check.execution import execute
from autotile.codegen.c.trial import Compiler
from autotile.codegen.trial import Emitted
from tests.checks import lowered, needs_c
from tests.typed_python import FLOATS, INTEGERS, Evaluator, Value, convert

COUNT = 12  # iterations of i
ROW = 300  # longer than a u8 can count
CASES = int(os.environ.get("AUTOTILE_FUZZ", "32"))


class Generator:
    def __init__(self, seed, floats):
        self.draw, self.floats = random.Random(seed), floats
        self.tensors = {f"X_{name}": Value(name, self.contents(name)) for name in (*INTEGERS, *FLOATS)}
        self.tensors["Table"] = Value("i16", [self.draw.randint(-999, 999) for _ in range(ROW)])

    def contents(self, name):
        draw = self.draw
        if name == "complex64":
            return [complex(draw.randint(-9, 9), draw.randint(-9, 9)) for _ in range(COUNT)]
        if name in FLOATS:
            return [convert(draw.uniform(-4, 4) * draw.choice([1, 1, 100]), name) for _ in range(COUNT)]
        low, high = INTEGERS[name]
        ends = [low, high] if name not in ("i32", "i64") else [-70000, high // 70000]
        return [
            draw.choice([*ends, 0, 1, draw.randint(*ends), draw.randint(max(low, -9), min(high, 9))])
            for _ in range(COUNT)
        ]

    def integer(self, depth):
        """Never a bare literal, since literals alone are folded as Python folds them."""
        draw = self.draw
        if not depth:
            return draw.choice([*(f"X_{name}[i]" for name in INTEGERS), "i", "(i * 30011)", "(i - 5)"])
        a, literal = self.integer(depth - 1), str(draw.choice([1, 3, -1, -7, 128, 256, 300, 70000, 2**32 + 5]))
        b = draw.choice([literal, self.integer(depth - 1), self.integer(0)])
        a, b = draw.choice([(a, b), (a, b), (b, a)])
        return draw.choice(
            [
                *(f"({a} {op} {b})" for op in "+-*+-*"),
                f"({a} {draw.choice(['//', '%'])} {b})".replace("// i)", "// (i + 1))"),
                f"{draw.choice(['min', 'max'])}({a}, {b})",
                f"{draw.choice(['abs', '-', *INTEGERS])}({self.integer(depth - 1)})",
                f"({a} if {self.condition(depth - 1)} else {b})",
                f"({self.integer(0)} {draw.choice(['and', 'or'])} {self.integer(0)})",
                f"({self.integer(0)} ** {draw.choice(['2', '(i % 3)', 'X_bool[i]'])})",
                f"Table[{self.subscript(depth - 1)}]",
                self.condition(depth - 1),
            ]
        )

    def subscript(self, depth):
        narrow = self.draw.choice(["X_u8[i]", "X_i8[i]", "X_u32[i]", "X_i16[i]"])
        return f"({narrow} * {self.draw.choice([4, -3])} - {self.integer(depth)}) % {ROW}"

    def condition(self, depth):
        draw = self.draw
        side = draw.choice([self.integer, self.integer, self.real])
        return f"({side(depth)} {draw.choice(['<', '>=', '==', '!='])} {draw.choice([side(0), '256', '-1', '0'])})"

    def real(self, depth):
        draw = self.draw
        if not depth:
            return f"X_{draw.choice(self.floats)}[i]"
        a, literal = self.real(depth - 1), draw.choice(["0.1", "3", "128256", "1e-9", "-1e9"])
        b = draw.choice([literal, literal, self.real(depth - 1), self.integer(min(depth - 1, 1))])
        a, b = draw.choice([(a, b), (b, a)])
        return draw.choice(
            [
                *(f"({a} {op} {b})" for op in "+-*/"),
                f"{draw.choice(['min', 'max'])}({a}, {b})",
                f"({a} if {self.condition(depth - 1)} else {b})",
                f"{draw.choice(self.floats)}({self.integer(depth - 1)})",
                f"sqrt(abs({self.real(depth - 1)}))",
                f"({self.integer(depth - 1)} / {self.integer(0)})",
                f"(2 ** {draw.choice(['-i', '(i - 5)', 'X_i4[i]'])})",
            ]
        )

    def any(self, depth):
        """An expression, and a type to assign it to."""
        name = self.draw.choice([*INTEGERS, *self.floats, *self.floats, "i64", "i64"])
        return self.draw.choice([self.integer, self.integer, self.real])(depth), name


def statements(generator):
    """Each as its output's type, its text with Y for that output, and the expected contents."""
    draw, evaluate = generator.draw, Evaluator(generator.tensors, COUNT)
    for depth in (1, 2, 3):
        text, name = generator.any(depth)
        yield name, f"Y[i] = {text}", [convert(number, name) for number in evaluate(text).numbers]

    if "f64" in generator.floats:
        text = f"X_complex64[i] {draw.choice('+-*')} {generator.integer(1)}"
        yield "complex64", f"Y[i] = {text}", evaluate(text).numbers

    (text, name), test = generator.any(1), f"{generator.condition(2)} == X_bool[i]"
    pairs = zip(evaluate(test).numbers, evaluate(text).numbers, strict=True)
    expected = [None if holds is None else convert(number, name) if holds else 0 for holds, number in pairs]
    yield name, f"if {test}:\n   Y[i] = {text}", expected

    length, shift = draw.choice(["X_u8[i]", "X_i8[i]", "X_i4[i]", "X_u32[i]"]), draw.choice(["- 1", "+ 40", "* 2"])
    table = generator.tensors["Table"].numbers
    expected = [sum(table[: max(stop, 0)]) for stop in evaluate(f"{length} {shift}", True).numbers]
    loop = draw.choice([f"min(ragged({length} {shift}), {ROW})):", f"{ROW}):\n   if c < {length} {shift}:"])
    yield "i32", f"for c in range({loop}\n    Y[i] += Table[c]", expected

    # Each of these gives one result in any order, and a sum into 16 bits is exact until it is rounded.
    name, op = draw.choice([*INTEGERS, *generator.floats]), draw.choice(["+", "-", "max", "min"])
    text = f"Table[{generator.subscript(0)}]" if name in FLOATS else generator.integer(1)
    total = 0
    for number in evaluate(text).numbers:
        if number is None or (name == "bool" and op in "+-"):
            return
        total = {"+": total + number, "-": total - number, "max": max(total, number), "min": min(total, number)}[op]
        total = total if name in FLOATS else convert(total, name)
    update = f"Y[0] {op}= {text}" if op in "+-" else f"Y[0] = {op}(Y[0], {text})"
    yield name, update, [convert(total, name)] + [0] * (COUNT - 1)


@pytest.mark.parametrize(
    ("target", "seeds", "in_c"),
    [
        pytest.param("scratchpad", range(CASES), False, id="plain"),
        pytest.param("ascend910b", range(-CASES // 8, 0), False, id="910b"),
        pytest.param("scratchpad", range(CASES, CASES + CASES // 4), True, id="C", marks=needs_c),
    ],
)
def test_random_expressions_agree_with_plain_python(target, seeds, in_c, write, tmp_path):
    judged = total = 0
    for seed in seeds:
        generator = Generator(seed, FLOATS[:4] if target == "scratchpad" else FLOATS[:3])
        found = list(statements(generator))
        body = "".join(
            f" for i in range({COUNT}):\n  {text.replace('Y[', f'Y{k}[')}\n" for k, (_, text, _) in enumerate(found)
        )
        inputs = {name: value for name, value in generator.tensors.items() if name in body}
        parameters = [f"{name}: {value.type}[{len(value.numbers)}]" for name, value in inputs.items()]
        parameters += [f"Y{k}: {name}[{COUNT}]" for k, (name, _, _) in enumerate(found)]
        program, _ = lowered(write(f"def kernel({', '.join(parameters)}):\n{body}"), target)
        arrays = {
            name: np.array(value.numbers, bool if value.type == "bool" else None) for name, value in inputs.items()
        }
        outputs = execute(program, arrays, partial(Emitted, Compiler(tmp_path).run, program.program) if in_c else None)
        for k, (name, text, expected) in enumerate(found):
            known = [
                (got, want) for got, want in zip(outputs[f"Y{k}"].tolist(), expected, strict=True) if want is not None
            ]
            assert [got for got, _ in known] == [want for _, want in known], (seed, name, text)
            judged, total = judged + len(known), total + COUNT
    assert judged > 0.85 * total
