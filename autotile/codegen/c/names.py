"""Users' names and text, made fit for C."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable

_KEYWORDS = """asm auto bool break case char const continue default do double else enum extern false float for goto if
inline int linux long main register restrict return short signed sizeof static struct switch true typedef typeof union
unix unsigned void volatile while"""
_MACROS = r"""I NAN INFINITY NULL MAXFLOAT complex imaginary errno math_errhandling autotile_trial autotile_tensors
M_(E|LOG2E|LOG10E|LN2|LN10|PI|PI_2|PI_4|1_PI|2_PI|2_SQRTPI|SQRT2|SQRT1_2)[fl]? (FP|MATH)_[A-Z0-9]+ HUGE_VAL[FL]?
(U?INT|WCHAR|WINT|SIZE|PTRDIFF|SIG_ATOMIC)\w*_(MIN|MAX|C) (u?int\w+|size|float|double|locale)_t"""
_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh drem erf erfc exp exp10 exp2 expm1 fabs
fdim finite floor fma fmax fmin fmod fpclassify frexp gamma hypot ilogb isfinite isinf isnan isnormal j0 j1 jn ldexp
lgamma llrint llround log log10 log1p log2 logb lrint lround modf nan nearbyint nextafter nexttoward pow pow10 remainder
remquo rint round scalb scalbln scalbn signbit significand sin sincos sinh sqrt tan tanh tgamma trunc y0 y1 yn abs arg
imag real conj proj"""
_LIBRARY = """abort alloca bcmp bcopy bsearch bzero calloc div exit fclose ffs fopen fork fread free fseek ftell fwrite
getc index labs malloc open printf putc puts qsort rand read realloc remove rename rewind rindex scanf select signal
signgam time write mem(c?cpy|chr|cmp|move|set) str(n?cat|r?chr|n?cmp|n?cpy|len|sep|str|tok)"""

_RESERVED = re.compile("|".join([*_KEYWORDS.split(), *_MACROS.split()]))
_FUNCTIONS = re.compile("|".join([f"c?({'|'.join(_MATH.split())})[fl]?", *_LIBRARY.split()]))


def identifier(name: str) -> str:
    """Return the name with each character that C forbids spelled out by its number."""
    return "".join(c if c.isascii() and (c.isalnum() or c == "_") else f"u{ord(c):04x}" for c in name)


def comment(text: str) -> str:
    """Return the text without the characters that could end a comment or continue a line."""
    return re.sub(r"[^][A-Za-z0-9_ ,.:;()<>=+*/-]|(?<=\*)/|/(?=\*)", "_", text)


class Names:
    """Gives each thing an identifier of its own, as near to its name as C allows."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._given: dict[Hashable, str] = {}

    def of(self, kind: str, name: str, external: bool = False) -> str:
        """An `external` name is seen by the linker, so it must also differ from the C library's."""
        if (kind, name) not in self._given:
            found = identifier(name)
            if not re.match(r"[A-Za-z]|_[a-z]", found):
                found = f"v{found}"
            while found in self._taken or _RESERVED.fullmatch(found) or (external and _FUNCTIONS.fullmatch(found)):
                found += "_"
            self._taken.add(found)
            self._given[kind, name] = found
        return self._given[kind, name]
