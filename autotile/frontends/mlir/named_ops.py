"""The loops and the subscripts of linalg's named operations, as `-linalg-generalize-named-ops` gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from autotile.errors import InputError
from autotile.frontends.mlir.syntax import Map, Tree

# The loops, then each operand. In a convolution's input, h stands for stride * h + dilation * kh.
_PRODUCTS = {
    "dot": "k: k, k, ",
    "matvec": "m k: m k, k, m",
    "vecmat": "n k: k, k n, n",
    "matmul": "m n k: m k, k n, m n",
    "matmul_transpose_a": "m n k: k m, k n, m n",
    "matmul_transpose_b": "m n k: m k, n k, m n",
    "batch_matvec": "b m k: b m k, b k, b m",
    "batch_vecmat": "b n k: b k, b k n, b n",
    "batch_matmul": "b m n k: b m k, b k n, b m n",
    "batch_matmul_transpose_a": "b m n k: b k m, b k n, b m n",
    "batch_matmul_transpose_b": "b m n k: b m k, b n k, b m n",
    "batch_reduce_matmul": "b m n k: b m k, b k n, m n",
    "mmt4d": "m n k m0 n0 k0: m k m0 k0, n k n0 k0, m n m0 n0",
    "batch_mmt4d": "b m n k m0 n0 k0: b m k m0 k0, b n k n0 k0, b m n m0 n0",
    "conv_1d": "w kw: w, kw, w",
    "conv_2d": "h w kh kw: h w, kh kw, h w",
    "conv_3d": "d h w kd kh kw: d h w, kd kh kw, d h w",
    "conv_1d_nwc_wcf": "n w f kw c: n w c, kw c f, n w f",
    "conv_1d_ncw_fcw": "n f w c kw: n c w, f c kw, n f w",
    "conv_2d_nhwc_hwcf": "n h w f kh kw c: n h w c, kh kw c f, n h w f",
    "conv_2d_nhwc_fhwc": "n h w f kh kw c: n h w c, f kh kw c, n h w f",
    "conv_2d_nchw_fchw": "n f h w c kh kw: n c h w, f c kh kw, n f h w",
    "conv_2d_ngchw_fgchw": "n g f h w c kh kw: n g c h w, f g c kh kw, n g f h w",
    "conv_2d_ngchw_gfchw": "n g f h w c kh kw: n g c h w, g f c kh kw, n g f h w",
    "conv_2d_nhwgc_gfhwc": "n h w g f kh kw c: n h w g c, g f kh kw c, n h w g f",
    "conv_3d_ndhwc_dhwcf": "n d h w f kd kh kw c: n d h w c, kd kh kw c f, n d h w f",
    "conv_3d_ncdhw_fcdhw": "n f d h w c kd kh kw: n c d h w, f c kd kh kw, n f d h w",
    "depthwise_conv_1d_nwc_wc": "n w c kw: n w c, kw c, n w c",
    "depthwise_conv_1d_ncw_cw": "n w c kw: n c w, c kw, n c w",
    "depthwise_conv_1d_nwc_wcm": "n w c m kw: n w c, kw c m, n w c m",
    "depthwise_conv_2d_nhwc_hwc": "n h w c kh kw: n h w c, kh kw c, n h w c",
    "depthwise_conv_2d_nchw_chw": "n h w c kh kw: n c h w, c kh kw, n c h w",
    "depthwise_conv_2d_nhwc_hwcm": "n h w c m kh kw: n h w c, kh kw c m, n h w c m",
    "depthwise_conv_3d_ndhwc_dhwc": "n d h w kd kh kw c: n d h w c, kd kh kw c, n d h w c",
}
PRODUCTS = {f"linalg.{name}" for name in (*_PRODUCTS, "contract")}
COPIES = ("linalg.fill", "linalg.copy")


def is_linalg(name: str) -> bool:
    return name in PRODUCTS or name in (*COPIES, "linalg.generic")


def indexing_maps(name: str, attributes: Mapping[str, Any], ranks: list[int]) -> list[Map]:
    """Return one for each operand. The first has the names of the loops."""
    given, spelling = attributes.get("indexing_maps"), _PRODUCTS.get(name.removeprefix("linalg."))
    if name in COPIES:
        loops = tuple(f"d{k}" for k in range(ranks[-1]))
        given = [Map(loops, tuple(f"#{k}" for k in range(rank))) for rank in ranks]
    elif spelling and not given:
        given = _spelled(spelling, attributes)
    if not isinstance(given, list) or not all(isinstance(each, Map) for each in given):
        raise InputError(f"{name} needs indexing_maps")
    if [len(each.results) for each in given] != ranks or len({len(each.inputs) for each in given}) > 1:
        raise InputError(f"the operands of {name} have {ranks} dimensions, which its indexing maps do not")
    names = spelling.partition(":")[0].split() if spelling else ()
    return [given[0]._replace(inputs=tuple(names)), *given[1:]] if len(names) == len(given[0].inputs) else given


def _spelled(spelling: str, attributes: Mapping[str, Any]) -> list[Map]:
    loops, *operands = (part.split() for part in re.split("[:,]", spelling))
    place, windows = {name: f"#{k}" for k, name in enumerate(loops)}, [name for name in "dhw" if f"k{name}" in loops]
    factors = []
    for key in ("strides", "dilations"):
        given = attributes.get(key, 1)
        factors.append(given if isinstance(given, list) else [given] * len(windows))
        if len(factors[-1]) != len(windows) or not all(isinstance(n, int) and n > 0 for n in factors[-1]):
            raise InputError(f"{key} are {len(windows)} positive integers")
    sliding: dict[str, Tree] = {
        name: ("add", ("mul", place[name], stride), ("mul", place[f"k{name}"], dilation))
        for name, stride, dilation in zip(windows, *factors, strict=True)
    }
    forms: list[Mapping[str, Tree]] = [{**place, **sliding}, place, place]
    return [Map(tuple(loops), tuple(form[name] for name in names)) for form, names in zip(forms, operands, strict=True)]
