"""Programs from `torch.export` mean what eager PyTorch computes."""

import json
import zipfile
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import autotile
from autotile.check.execution import execute
from autotile.check.lowered import Lowered
from autotile.codegen.trial import Emitted
from autotile.errors import Error
from autotile.frontends.source import load_kernel
from autotile.ir.expr import Load
from tests.checks import needs_triton
from tests.codegen.test_triton import CHIP, machine, planned
from tests.frontends.exported import FOLDER, eager_results, sample
from tests.frontends.test_fuzzed_files import VALUES, edited, fuzz, pick
from tests.interpreter import run_kernel

SMALL = ["decoder", "decoder_core", "encoder", "encoder_core", "residual", "residual_core", "assorted"]
GRAPH = "archive/models/model.json"


def path(name):
    return str(FOLDER / f"{name}.pt2")


def graph(name):
    with zipfile.ZipFile(path(name)) as archive:
        return json.loads(archive.read(GRAPH))


def saved(file, description, **members):
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {GRAPH: json.dumps(description), **members}.items():
            archive.writestr(name, data)
    return str(file)


def inputs(kernel):
    given = (tensor for tensor in kernel.tensors.values() if tensor.role == "input")
    return {t.name: sample(t.name, t.shape, "int" if t.dtype.name == "i64" else "float") for t in given}


def assert_like_eager(found, name, tolerance):
    for ours, theirs in zip(found, eager_results(name), strict=True):
        np.testing.assert_allclose(np.array(ours, "f4"), theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("name", SMALL)
def test_the_kernel_computes_what_pytorch_does(name):
    kernel = load_kernel(path(name), {"x_dim1": 7} if name == "decoder" else {})
    outputs = {t.name: np.zeros(t.shape) for t in kernel.tensors.values() if t.role == "output"}
    with np.errstate(all="ignore"):
        run_kernel(kernel, inputs(kernel) | outputs)
    assert_like_eager(outputs.values(), name, 1e-5)


def test_a_layer_in_the_simulator():
    arrays = inputs(load_kernel(path("decoder_f16"), {}))
    assert_like_eager(autotile.run(path("decoder_f16"), inputs=arrays).values(), "decoder_f16", 3e-3)


@needs_triton
def test_a_layer_in_triton():
    planning, _, variant, _ = planned(path("decoder_f16"), CHIP)
    program = Lowered(planning.source, CHIP, variant.nest, variant.nest)
    found = execute(
        program, inputs(load_kernel(path("decoder_f16"), {})), partial(Emitted, machine(variant), variant.nest)
    )
    assert_like_eager(found.values(), "decoder_f16", 3e-3)


@pytest.mark.parametrize("name", ["decoder", "encoder"])
def test_views_cost_no_copy_and_no_division(name):
    statements = load_kernel(path(name), {}).statements
    indices = (index for each in statements for access in each.accesses for index in access.subscripts)
    assert all(getattr(index, "linear", True) for index in indices)
    copies = [each for each in statements if isinstance(each.value, Load) and not each.reduction]
    assert not [each for each in copies if each.value.is_affine]


def test_a_dynamic_size_is_a_number_or_a_range():
    assert autotile.tile(path("projection")).sizes == {"input_dim0": 8}
    plan = autotile.tile(path("projection"), sizes={"input_dim0": 300})
    function = autotile.tiling_function(path("projection"), sizes={"input_dim0": (1, 512)})
    assert function.planned(input_dim0=300)[1].cycles <= 1.3 * plan.cycles
    with pytest.raises(autotile.InputError, match="up to 4,096"):
        autotile.tile(path("projection"), sizes={"input_dim0": 5000})


def test_explain_names_the_modules_of_each_band(cli):
    heading, first = cli("explain", path("projection")).out.partition("time by band")[2].splitlines()[:2]
    assert heading.split() == ["cycles", "share", "unit", "modules"] and first.split()[-2:] == ["0,", "1"]


def test_unknown_operators_are_all_listed(cli):
    result = cli("tile", path("unknown"))
    assert result.status == 2 and "aten.cumsum.default (2 times), aten.flip.default, aten.sort.default" in result.err


def test_no_pickle_is_run(tmp_path):
    trap = f"cbuiltins\nopen\n(V{tmp_path / 'ran'}\nVw\ntR.".encode()
    members = {"archive/data/weights/weight_0": trap, "archive/data/sample_inputs/model.pt": trap}
    assert load_kernel(saved(tmp_path / "M.PT2", graph("projection"), **members), {}).statements
    assert not (tmp_path / "ran").exists()


def test_a_write_through_another_view_is_refused(tmp_path):
    description = graph("residual")
    nodes = description["graph_module"]["graph"]["nodes"]
    added = next(node for node in nodes if node["target"] == "torch.ops.aten.add_.Tensor")
    nodes[nodes.index(added) + 1]["inputs"][0] = added["inputs"][0]
    with pytest.raises(autotile.InputError, match="changed in place"):
        load_kernel(saved(tmp_path / "stale.pt2", description), {})


@pytest.mark.parametrize("data", [b"", b"PK\3\4 cut short", b"PK\5\6" + bytes(18)])
def test_a_file_that_holds_no_program(data, cli, write):
    result = cli("tile", file := write(data, "model.pt2"))
    assert result.status == 2 and file in result.err and "torch.export.save" in result.err


@fuzz
@given(st.data())
def test_a_damaged_graph_gives_a_kernel_or_an_error(tmp_path_factory, data):
    description = graph(pick(data, ["projection", "residual", "assorted", "encoder", "decoder"]))
    part = description["graph_module"]["graph"]
    key = pick(data, ["nodes", "nodes", "tensor_values"])
    part[key] = edited(data, part[key], VALUES)
    file = saved(tmp_path_factory.getbasetemp() / "damaged.pt2", description)
    try:
        assert load_kernel(file, {}).statements
    except Error as error:
        assert file in str(error)


@pytest.mark.parametrize("name", SMALL)
def test_a_live_program_reads_as_its_file(name):
    from tests.frontends.exported.layers import exported  # which skips without PyTorch

    assert load_kernel(exported(name)[0], {}) == load_kernel(path(name), {})
