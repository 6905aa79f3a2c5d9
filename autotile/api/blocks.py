"""Block constants for a Triton kernel that stays as it is: the function `blocks`, and the decorator."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any, Unpack

from autotile.errors import InputError, check_known
from autotile.options.keywords import checked, takes
from autotile.options.table import BlockOptions
from autotile.targets.reader import TargetSource, load_target

if TYPE_CHECKING:
    from autotile.blocking.choosing import Blocks
    from autotile.blocking.search import Config
    from autotile.frontends.triton.launch import Launch

_TOP = 5
_REMEMBERED = 4096  # launches of one kernel


@takes(BlockOptions)
def blocks(kernel: object, target: TargetSource = None, **options: Unpack[BlockOptions]) -> Blocks:
    """Return block constants for a Triton kernel, best first. None of them changes the kernel's result.

    The kernel is "FILE:FUNCTION", which is parsed and never run, or a function under `@triton.jit`.
    """
    return _chosen(launch_of(kernel, options), target, checked(options))


def launch_of(kernel: object, options: Mapping[str, Any]) -> Launch:
    from autotile.frontends.triton.arguments import argument
    from autotile.frontends.triton.launch import Launch, formula
    from autotile.frontends.triton.live import calling, function_of
    from autotile.frontends.triton.source import kernel_in

    given = checked(options)
    function = kernel_in(os.fspath(kernel)) if isinstance(kernel, str | os.PathLike) else function_of(kernel)
    if not given.get("choose") or not given.get("grid"):
        raise InputError("name the blocks with --choose, and give each axis of the grid with --grid")

    def rule(flag: str, value: Any) -> Any:
        return calling(value, {}) if callable(value) else formula(str(value), f"{flag} {value}")

    return Launch(
        function,
        {name: argument(name, value) for name, value in given.get("arg", {}).items()},
        given["choose"],
        [rule("--grid", axis) for axis in given["grid"]],
        {name: rule("--derive", value) for name, value in given.get("derive", {}).items()},
        {f"`{' '.join(str(text).split())}`": rule("--require", text) for text in given.get("require", ())},
    ).checked()


def _chosen(launch: Launch, target: TargetSource, given: Mapping[str, Any]) -> Blocks:
    from autotile.blocking.choosing import choose

    chip, described = None, load_target(target)
    if given.get("check"):
        from autotile.codegen.triton.trial import chip_of, require_toolchain

        require_toolchain("--check")
        chip = chip_of(described)
    check_known("block", varied := given.get("vary", ()), launch.blocks, "--vary")
    return choose(launch, described, given.get("top", _TOP), varied, given.get("powers_of_two", False), chip)


def choose_blocks(
    *names: str,
    key: Sequence[str] | None = None,
    target: TargetSource = None,
    require: Sequence[str] = (),
    powers_of_two: bool = False,
) -> Callable[[Any], ChosenBlocks]:
    """Goes where `triton.autotune` would, and picks these blocks from each launch's own arguments and grid.

    They are chosen again when an argument in `key` or a tensor's type changes; with no key, when any integer does.
    For other new arguments they are kept if they still fit and keep the result. A block that a launch gives is taken
    as the author's value. `require` has conditions, as for `blocks`.
    """
    options = checked({"choose": names, "require": require, "powers_of_two": powers_of_two, "top": 1})
    if not names:
        raise InputError("choose_blocks takes the names of the blocks, as in @choose_blocks('BLOCK_M', key=['M'])")
    return partial(ChosenBlocks, key=key, target=load_target(target), options=options)


class ChosenBlocks:
    """A kernel that is launched as `kernel[grid](...)`. `best_config` is that of its last launch."""

    def __init__(self, fn: Any, key: Sequence[str] | None, target: TargetSource, options: Mapping[str, Any]) -> None:
        from autotile.frontends.triton.live import function_of

        self.fn, self._function, self._target, self._options = fn, function_of(fn), target, options
        self.arg_names = [parameter.arg for parameter in self._function.parameters]
        self._key = [key] if isinstance(key, str) else key
        check_known("argument", [*options["choose"], *(self._key or ())], self.arg_names, self._function.place())
        self._heuristics: dict[str, Any] = {}  # of `triton.heuristics` below this decorator
        while hasattr(fn, "fn"):
            self._heuristics, fn = self._heuristics | getattr(fn, "values", {}), fn.fn
        self.best_config: Config | None = None
        self._configs: OrderedDict[object, Config] = OrderedDict()  # by key, and by all that a launch gives
        self._lock = Lock()

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **named: Any) -> Any:
        given = dict(zip(self.arg_names, args, strict=False)) | {k: v for k, v in named.items() if k in self.arg_names}
        with self._lock:
            config = self.best_config = self._config(given, grid)
        options = {name: value for name, value in named.items() if name not in given}
        if not config.multibuffer and os.environ.get("TRITON_INTERPRET") != "1" and _takes_multibuffer():
            options.setdefault("multibuffer", False)
        return self.fn.run(grid=grid, warmup=warmup, **given | config.blocks, **options)

    def _config(self, given: Mapping[str, Any], grid: Any) -> Config:
        from autotile.blocking.search import allows

        places: dict[int, str] = {}  # two arguments may be one tensor
        tensors = {n: places.setdefault(v.data_ptr() or id(v), n) for n, v in given.items() if hasattr(v, "data_ptr")}
        types = tuple((name, first, str(given[name].dtype)) for name, first in tensors.items())
        scalars = {n: float if isinstance(v, float) else v for n, v in given.items() if n not in tensors}
        keyed = types, *((n, v) for n, v in scalars.items() if self._key is None or n in self._key)

        usual = self._configs.get(keyed)
        if usual and (config := self._configs.get(self._whole_key(keyed, given, scalars, grid, usual))):
            self._configs.move_to_end(keyed)
            return config
        launch = self._launch(given, tensors, grid)
        fine = usual and allows(launch, usual.blocks, usual.multibuffer, load_target(self._target))
        config = usual if usual and fine else _chosen(launch, self._target, self._options)[0]
        self._configs[self._whole_key(keyed, given, scalars, grid, self._configs.setdefault(keyed, config))] = config
        while len(self._configs) > _REMEMBERED:
            self._configs.popitem(last=False)
        return config

    def _whole_key(
        self, key: object, given: Mapping[str, Any], scalars: Mapping[str, Any], grid: Any, usual: Config
    ) -> object:
        """The grid and the heuristics may depend on more than the scalars."""
        values = {**given, **usual.blocks}
        for name, rule in self._heuristics.items():
            values[name] = rule(values)
        derived = tuple(values[name] for name in self._heuristics)
        return key, tuple(scalars.items()), derived, tuple(grid(values) if callable(grid) else grid)

    def _launch(self, given: Mapping[str, Any], tensors: Mapping[str, str], grid: Any) -> Launch:
        from autotile.frontends.triton.arguments import argument
        from autotile.frontends.triton.launch import Launch, formula
        from autotile.frontends.triton.live import calling

        values = {n: v if isinstance(v, str) else argument(tensors.get(n, n), v) for n, v in given.items()}
        derived = {name: calling(rule, given) for name, rule in self._heuristics.items()}
        required = {f"`{text}`": formula(text, f"require={text!r}") for text in self._options["require"]}
        axes = calling(grid if callable(grid) else lambda _: tuple(grid), given)
        return Launch(self._function, values, self._options["choose"], [axes], derived, required).checked()


def _takes_multibuffer() -> bool:
    """Only Triton for Ascend knows the option."""
    from triton.backends import backends

    return "ascend" in backends
