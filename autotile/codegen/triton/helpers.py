"""The functions that an emitted kernel may call, where Triton has none that means what the source does."""

import re

# Each comes after those that it calls. Triton's own // and % round towards zero.
_TEXT = """\
def floor_mod(a, b):
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)

def floor_div(a, b):
    return (a - floor_mod(a, b)) // b

def multiply(a, b):
    return a * b

def tanh(x):
    e = tl.exp(2 * tl.minimum(x, 10.0, tl.PropagateNan.ALL))
    return tl.where(tl.abs(x) < 0.02, x - x * x * x / 3, (e - 1) / (e + 1))

def log1p(x):
    near = x * (1 - x * (0.5 - x * (1 / 3 - x * 0.25)))
    return tl.where(tl.abs(x) < 0.03, near, tl.log(1 + x))

def expm1(x):
    near = x * (1 + x * (0.5 + x * (1 / 6 + x / 24)))
    return tl.where(tl.abs(x) < 0.05, near, tl.exp(x) - 1)

def round_to_even(x):
    shift = tl.where(x < 0, -8388608.0, 8388608.0)  # from 2**23 on, a float32 has no fraction
    return tl.where(tl.abs(x) < 8388608.0, x + shift - shift, x)

def power(x, y):
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp(y * tl.log(tl.abs(x))))
    odd = tl.floor(y / 2) != y / 2
    sign = tl.where((tl.floor(y) != y) & (x > float("-inf")), float("nan"), 1.0)
    return tl.where(x < 0, tl.where(odd & (tl.floor(y) == y), -size, sign * size), size)"""

HELPERS = {re.findall(r"\w+", text)[1]: f"@triton.jit\n{text}" for text in _TEXT.split("\n\n")}
