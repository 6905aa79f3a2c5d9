"""A plan's mapping rebuilds it, and an edit of either the mapping or the bands is never ignored."""

import json
import random

import pytest
from msgspec import structs

import autotile
from autotile import Infeasible, InputError, Plan, pipeline
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.ir.mapping import USUAL_LAYOUT, Layout
from autotile.stored import decisions
from tests.checks import with_its_types
from tests.random_nests import random_nest
from tests.search.test_mappings import loosened, random_pins

SMALL = {"M": 200, "N": 96, "K": 80}


def assert_rebuilds(source, target, plan):
    """From the mapping alone, through JSON, all comes back but what only the search knows."""
    kernel, alone = load_kernel(source, plan.sizes), Plan.from_json(structs.replace(plan, bands=[]).to_json())
    assert alone.mapping == plan.mapping and hash(alone.mapping) == hash(plan.mapping)
    (again,) = pipeline.plan(kernel, autotile.load_target(target), alone).plans
    proof = {"status": plan.status, "lower_bound": plan.lower_bound, "notes": plan.notes}
    assert json.loads(structs.replace(again, **proof).to_json()) == json.loads(plan.to_json())


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
@pytest.mark.parametrize("name", shipped_kernels())
def test_shipped_kernels_are_rebuilt_from_their_mappings(name, target):
    assert_rebuilds(name, target, autotile.tile(name, with_its_types(name, target)))


def rebuilds_random_nest(seed):
    """Whether the nest could be planned under some of its random pins."""
    text, rng = random_nest(seed)[0], random.Random(seed)
    target = rng.choice(["ascend910", "ascend910b", "scratchpad"])
    levels = 1 if "ascend" in target else rng.choice([1, 2, 3])
    loops = [loop for loop in "ijk" if f"for {loop} " in text] or ["i"]
    tiles = lambda _: sorted((rng.randint(1, 5) for _ in range(rng.randint(1, levels))), reverse=True)  # noqa: E731
    pins = random_pins(rng, loops, list("ABCUV"), tiles)
    for _ in loosened(rng, pins):
        try:
            plans = autotile.tile(text, target, top=2, **pins)
        except (Infeasible, InputError):
            continue
        for plan in plans:
            assert_rebuilds(text, target, plan)
        return True
    return False


def test_random_nests_under_random_pins_are_rebuilt_from_their_mappings():
    assert sum(map(rebuilds_random_nest, range(12))) >= 6


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("reduce_sum", "ascend910", {"split": {"c": 4}}),  # a band clears
        ("reduce_sum", "scratchpad", {"split": {"c": 4}, "goal": "traffic"}),
        ("softmax", None, {"in_place": False, "cores": 7}),
        ("softmax", None, {"reuse": False, "copies": 1}),
        ("softmax", None, {"scratch": {"UB": "16384*r + 512"}, "queues": "X,Y"}),
        ("matmul", None, {"sizes": SMALL, "order": "k,m,n", "transpose": "A"}),
        ("matmul_bias_gelu", None, {"sizes": SMALL, "mixed": True, "hoist": 1}),
    ],
)
def test_pinned_plans_are_rebuilt_from_their_mappings(name, target, options):
    assert_rebuilds(name, target, autotile.tile(name, target, **options))


@pytest.fixture
def stored():
    return json.loads(
        autotile.tile("matmul", sizes=SMALL, fix={"m": (64, 64), "n": (32, 32), "k": (80, 80)}, hoist=0).to_json()
    )


def reopened(fields):
    assert autotile.verify("matmul", plan=fields).ok
    return json.loads(autotile.emit("matmul", format="json", plan=fields))


def test_an_unedited_plan_is_opened_without_guessing(stored, monkeypatch):
    monkeypatch.delattr(decisions, "migrate")
    resorted = json.loads(json.dumps(stored, sort_keys=True))
    assert reopened(resorted)["bands"] == stored["bands"]


def test_edited_bands_count_and_the_mapping_follows(stored):
    stored["bands"][0]["tiles"]["k"] = [32, 16]
    again = reopened(stored)
    assert again["bands"][0]["tiles"]["k"] == again["mapping"]["bands"][0]["tiles"]["k"] == [32, 16]
    assert [b["offset"] for b in again["bands"][0]["buffers"]] == [b["offset"] for b in stored["bands"][0]["buffers"]]


def test_an_edited_mapping_counts_and_gets_new_addresses(stored):
    stored["mapping"]["bands"][0]["tiles"]["m"] = [128, 128]
    stored["mapping"]["bands"][0]["copies"] = {"A_local_L1": 3}
    (band,) = reopened(stored)["bands"]
    assert band["tiles"]["m"] == [128, 128]
    assert {b["name"]: b["copies"] for b in band["buffers"] if b["copies"] > 1} == {"A_local_L1": 3}


def test_edits_of_both_must_agree(stored):
    stored["mapping"]["bands"][0]["tiles"]["k"] = [32, 16]
    stored["bands"][0]["tiles"]["k"] = [32, 32]
    with pytest.raises(InputError, match="both edited, and they disagree"):
        reopened(stored)
    stored["bands"][0]["tiles"]["k"] = [32, 16]
    stored["bands"][0]["buffers"][0]["offset"] = 1 << 18
    assert reopened(stored)["bands"][0]["buffers"][0]["offset"] == 1 << 18


def test_a_mapping_that_overflows_fails_the_check():
    stored = json.loads(autotile.tile("softmax").to_json())
    stored["mapping"]["bands"][0]["tiles"]["r"] = [64]
    assert autotile.verify("softmax", plan=stored).faults[0].startswith("capacity")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"tile": {}}, "unknown field `tile`"),
        ({"tiles": {"m": [16, 16]}}, "the loop n is missing"),
        ({"order": ["m", "n", "q"]}, "unknown loop 'q'"),
        ({"statements": ["S1"]}, "lists the statement S0 0 times"),
        ({"parts": {"m": 0}}, "the split of m must be from 1"),
        ({"parts": {"m": None}}, "the split of m must be from 1"),
        ({"copies": {"A_local_UB": 2}}, "unknown buffer 'A_local_UB'"),
        ({"hoists": {"C_local_L0C": ["m", 0]}}, "it is not loaded from DDR"),
        ({"hoists": {"A_local_L1": ["m", 5]}}, "cannot leave level 5 of m"),
        ({"layout": {"bypass": ["C"]}}, "`bypass` does not suit"),
        ({"layout": {"folded": True}}, "`folded` does not suit"),
        ({"layout": {"held": 1}}, "cannot be held at level 1"),
        ({"layout": {"dense_row": ["m", "n"]}}, "cannot form a dense row"),
        ({"outer": 7}, "all inside its 7 outer loops"),
        ({"cores": 0}, "Expected `int` >= 1"),
    ],
)
def test_a_mapping_that_makes_no_sense_is_refused(stored, edit, message):
    stored["mapping"]["bands"][0] |= edit
    with pytest.raises(InputError, match=message):
        reopened(stored)


def test_an_unknown_rewrite_is_refused(stored):
    stored["mapping"]["rewrites"] = ["stage_operand"]
    with pytest.raises(InputError, match="did you mean 'stage_operands'"):
        reopened(stored)


def test_equal_mappings_have_one_hash():
    (band,) = autotile.tile("softmax").mapping.bands
    spellings = [band, structs.replace(band, layout=Layout()), structs.replace(band, layout=USUAL_LAYOUT)]
    spellings.append(structs.replace(band, tiles=dict(reversed(band.tiles.items()))))
    assert len(set(spellings)) == 1
