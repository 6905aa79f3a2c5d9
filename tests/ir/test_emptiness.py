"""A question that isl has answered for all sizes gives, at each, what listing its points does."""

import itertools
import random

import islpy as isl
import pytest

from autotile.errors import TooHard
from autotile.ir import emptiness
from autotile.ir.emptiness import Difference, is_empty
from autotile.ir.isl import Isl
from autotile.recent import Recent

POINTS = list(itertools.product(range(13), repeat=2))
BOX = "0 <= i0 < {} and 0 <= i1 < {}"
CONDITIONS = ["i0 + i1 >= {}", "2*i0 == i1 + {}", "3*i0 + 2*i1 == {}", "i0 - i1 > -{}", "i1 != {}", "i0 < i1 - {}"]


def outside(context, part, whole):
    return Difference(context.set(part), context.set(whole))


def as_set(condition):
    return f"{{ [i0, i1] : {condition.replace('==', '=')} }}"


def listed(condition):
    code = compile(condition, "condition", "eval")
    return {(i0, i1) for i0, i1 in POINTS if eval(code, {"i0": i0, "i1": i1})}


@pytest.fixture
def asked(monkeypatch):
    """The texts that isl is given, with empty caches."""
    for name in ("_AT_SOME", "_AT_ALL"):
        cache = getattr(emptiness, name)
        monkeypatch.setattr(emptiness, name, Recent(cache.most, cache.weight))
    texts, parsed = [], Isl.set
    monkeypatch.setattr(Isl, "set", lambda context, text: texts.append(text) or parsed(context, text))
    return texts


@pytest.mark.parametrize("most_steps", [emptiness._STEPS_FOR_ALL, 10])
def test_every_size_gets_the_answer_of_brute_force(most_steps, asked, monkeypatch):
    monkeypatch.setattr(emptiness, "_STEPS_FOR_ALL", most_steps)
    draw, answers = random.Random(0), []
    for _ in range(12):
        first, second, third = draw.choices(CONDITIONS, k=3)
        for _ in range(40):
            forms = (f"{BOX} and {first}", f"{second} {draw.choice(['and', 'or'])} {third}")
            part, whole = (form.format(*draw.choices(range(13), k=3)) for form in forms)
            answers.append(is_empty(Isl(), outside, as_set(part), as_set(whole)))
            assert answers[-1] == (listed(part) <= listed(whole)), (part, whole)
    assert 100 < sum(answers) < len(answers) - 100
    assert any("_p" in text for text in asked)


@pytest.mark.parametrize("steps", range(1, 8))
def test_steps_may_run_out_while_a_number_is_read(steps):
    context = Isl()
    number = isl.Val.int_from_si(context.context, 7)
    with pytest.raises(TooHard), context.limited(steps):
        for _ in range(10):
            number.to_python()


def test_after_a_few_sizes_isl_is_not_asked(asked):
    def within(rows, columns):
        return is_empty(Isl(), outside, as_set(f"0 <= i1 <= i0 < {rows}"), as_set(f"i0 + i1 < {columns}"))

    assert [within(rows, 19) for rows in (9, 9, 10, 11, 12, 13)] == [True, True, True, False, False, False]
    assert len(asked) == 10
    assert [within(1000, columns) for columns in (1998, 1999, 10**30)] == [False, True, True]
    assert len(asked) == 10


@pytest.mark.parametrize(
    ("context", "condition"), [({}, "i0 mod 4 = 3 and 0 <= i0 < {}"), ({"fresh": True}, "3 <= i0 < {}")]
)
def test_where_steps_may_run_out_each_size_is_asked_alone(context, condition, asked):
    answers = [is_empty(Isl(**context), outside, as_set(condition.format(n)), as_set("false")) for n in range(2, 9)]
    assert answers == [True] * 2 + [False] * 5
    assert len(asked) == 14 and not any("_p" in text for text in asked)
