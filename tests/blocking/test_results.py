"""No block that is offered changes a result. Triton's interpreter is the judge."""

import itertools
import random

import numpy as np
import pytest

import autotile
from autotile.api.blocks import launch_of
from autotile.blocking.roles import Meaning
from tests.blocking.interpreting import agree, results
from tests.blocking.launches import launches
from tests.checks import needs_triton

FULL, SMALL = launches(), launches(small=True)
ROLES = {
    "gated": ["is free"],
    "axpy": ["is free"],
    "unmasked": ["must divide 6,291,456"],
    "body and tail": ["is free"],
    "softmax": ["is free", "must cover 1,536"],
    "online softmax": ["is free"],
    "variance": ["is free"],
    "careless variance": ["must divide 49,152"],
    "forgotten tail": ["must divide 49,152"],
    "partial sums": ["is kept at 1,536"],
    "group scales": ["is kept at 1,536"],
    "column sums": ["is free", "is free"],
    "running sum": ["is free", "is free"],
    "sum in chunks": ["is kept at 8", "is free"],
    "ragged": ["is free"],
    "ragged in one tile": ["is kept at 1,536"],
    "argmax": ["is free"],
    "product": ["is free"] * 3,
    "wrapped product": ["is free"] * 3,
    "causal attention": ["must divide 2,048"] * 2,
    "overlapping shares": ["is free"],
    "separate shares": ["must divide 2,048"],
    "chunk numbers": ["is kept at 1,536"],
}


@pytest.mark.parametrize("name", ROLES)
def test_roles(name):
    kernel, options = FULL[name]
    assert [role.partition(":")[0] for role in autotile.blocks(kernel, **options).roles.values()] == ROLES[name]


def integers(name, count):
    rising = {"Ends": np.arange(count) * 90 + np.arange(count) % 3, "Chunks": np.arange(count)}
    return rising.get(name, np.arange(count) * 7 % 20 * (np.arange(count) % 4 > 0))


@needs_triton
@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in SMALL if name != "argmax"])  # which the interpreter lacks
def test_the_choices_and_all_else_that_is_allowed_give_one_result(name):
    kernel, options = SMALL[name]
    meaning = Meaning(launch := launch_of(kernel, options))
    values = (16, 32, 48, 64, 80) if "BM" in launch.blocks else (2, 5, 7, 8, 32, 40, 96, 100, 128, 640)
    every = [dict(zip(launch.blocks, each, strict=True)) for each in itertools.product(*[values] * len(launch.blocks))]
    allowed = [blocks for blocks in every if meaning.is_kept_by(blocks) and np.prod(launch.programs(blocks)) < 100]
    chosen = [config.blocks for config in autotile.blocks(kernel, top=2, **options)]
    choices = [meaning.reference, *chosen, *random.Random(0).sample(allowed, min(len(allowed), 4))]
    reference, *others = results(launch, choices, integers)
    assert [blocks for blocks, ours in zip(choices[1:], others, strict=True) if not agree(ours, reference)] == []


@needs_triton
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("careless variance", {"BLOCK": 80}),
        ("unmasked", {"BLOCK": 100}),
        ("softmax", {"COLUMNS": 64}),
        ("forgotten tail", {"BLOCK": 40}),
        ("causal attention", {"BM": 16, "BN": 32}),
        ("partial sums", {"BLOCK": 192}),
        ("group scales", {"BLOCK": 192}),
        ("sum in chunks", {"ROWS": 4}),
        ("ragged in one tile", {"BLOCK": 64}),
        ("chunk numbers", {"BLOCK": 48}),
    ],
)
def test_a_block_that_is_ruled_out_does_change_the_result(name, wrong):
    meaning = Meaning(launch := launch_of(*SMALL[name]))
    assert not meaning.is_kept_by(blocks := meaning.reference | wrong)
    assert not agree(*results(launch, [meaning.reference, blocks], integers))
