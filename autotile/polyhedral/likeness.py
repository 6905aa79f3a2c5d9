"""Tells when two groups of statements are the same but for their tensors' names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache

from msgspec import structs

from autotile.ir.expr import Expr, Load, rewrite
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.strips import reads_boxes


class Likeness:
    """Called with the indices of some statements, returns a key. With `by_name`, their tensors' names count too."""

    def __init__(self, analysis: Analysis, by_name: bool, forms: dict[Hashable, int]) -> None:
        """Kernels that share the table of `forms` have keys that can be compared."""
        self.analysis, self.by_name = analysis, by_name
        self._forms = forms
        self._form = cache(self._numbered)

    def __call__(self, indices: Sequence[int]) -> Hashable:
        analysis, inside = self.analysis, set(indices)
        statements = [analysis.statements[index] for index in indices]
        tensors: dict[str, int] = {}
        loops: dict[int, int] = {}
        uses = tuple(tensors.setdefault(name, len(tensors)) for s in statements for name in s.tensors)
        nests = tuple(loops.setdefault(loop, len(loops)) for s in statements for loop in s.nest)
        declared = (analysis.kernel.tensors[name] for name in tensors)
        kinds = tuple((t.name * self.by_name, t.shape, t.role, t.fractal) for t in declared)
        written = (s.write.tensor for s in statements)
        leave = tuple(frozenset(self._part_read(k, name) for k in analysis.readers[name] - inside) for name in written)
        return tuple(map(self._form, indices)), uses, nests, kinds, leave

    def _part_read(self, index: int, tensor: str) -> Hashable:
        """A later band that reads only a triangle lets this one leave out tiles. Readers of boxes are all alike."""
        return None if reads_boxes(self.analysis, index, tensor) else self._form(index)

    def _numbered(self, index: int) -> int:
        """Return a number for what a statement computes, with its tensors known by their places in it."""
        s = self.analysis.statements[index]
        places = {name: str(place) for place, name in enumerate(s.tensors)}

        def renamed(node: Expr) -> Expr:
            return structs.replace(node, tensor=places.get(node.tensor, "")) if isinstance(node, Load) else node

        values = tuple(value and rewrite(value, renamed) for value in (s.write.element, s.value, s.guard, s.distinct))
        form = (s.loops, s.domain, s.support, s.reduction, s.running, s.unordered, s.atomic, s.paged, s.ragged, values)
        return self._forms.setdefault(form, len(self._forms))
