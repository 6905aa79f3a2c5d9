"""One table gives the flags, the keywords and their help."""

import inspect
import pydoc
import re

import pytest

import autotile
from autotile.options.table import OPTIONS, PinOptions

DOCUMENTED = (
    *("top", "inputs", "sizes", "goal", "solver", "fix", "order", "copies", "cores", "hoist", "split", "bypass", "cut"),
    *("in_place", "dense", "divide", "transpose", "scratch", "reuse", "mixed", "queues", "distinct", "finite"),
)


def test_the_signature_and_the_help_show_every_keyword():
    parameters = inspect.signature(autotile.tile).parameters
    assert set(DOCUMENTED) <= set(parameters) and "options" not in parameters
    assert (parameters["solver"].default, parameters["cores"].annotation) == ("auto", int | None)
    text = " ".join(pydoc.render_doc(autotile.tile, renderer=pydoc.plaintext).split())
    assert all(f"{name} (" in text and OPTIONS[name].help in text for name in DOCUMENTED)


@pytest.mark.parametrize("command", ["explain", "verify", "run", "emit", "packing", "regions"])
def test_a_function_has_a_keyword_for_each_flag_of_its_command(command, cli):
    flags = set(re.findall(r"(?m)^  (-[DI]|--[\w-]+)", cli(command, "--help").out)) - {
        "--outputs",
        "--depth",
        "--format",
    }
    parameters = inspect.signature(getattr(autotile, command)).parameters
    assert flags == {OPTIONS[name].flag for name in parameters if name in OPTIONS and name != "on_note"}


def test_a_wrong_keyword_is_a_type_error_with_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'sizes'") as caught:
        autotile.tile("softmax", size={"R": 8})
    assert isinstance(caught.value, autotile.InputError)


@pytest.mark.parametrize("name", [*PinOptions.__annotations__, "sizes", "goal", "solver", "inputs", "plan", "html"])
def test_a_value_of_the_wrong_type_is_bad_input(name):
    with pytest.raises(autotile.InputError):
        autotile.explain("softmax", **{name: 1.5})


def test_the_defaults_in_the_signature_may_be_passed():
    parameters = inspect.signature(autotile.emit).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters if parameter.name in OPTIONS}
    assert autotile.emit("softmax", format="json", **defaults) == autotile.tile("softmax").to_json()
