"""Edits that break a good tile program, to show that the checker's rules can fail."""

from msgspec import structs

from autotile.check.verification import check_rules
from autotile.ir.tile_program import Band, For, If


def _edited(body, change):
    """Each node goes through `change`, innermost first. None drops it. Bands are not entered."""
    inner = (structs.replace(n, body=_edited(n.body, change)) if isinstance(n, For | If) else n for n in body)
    return tuple(node for node in map(change, inner) if node is not None)


def corrupted(lowered, corrupt):
    """The lowered plan with `corrupt` applied to each band, in both forms of its program. None drops the band."""

    def edit(program):
        return structs.replace(program, body=_edited(program.body, lambda n: corrupt(n) if isinstance(n, Band) else n))

    return structs.replace(lowered, nest=edit(lowered.nest), program=edit(lowered.program))


def buffer(name, **changes):
    """Sets fields of a band's buffer. A value may be a function of all its buffers."""

    def corrupt(band):
        values = {key: value(band.buffers) if callable(value) else value for key, value in changes.items()}
        return structs.replace(band, buffers=band.buffers | {name: structs.replace(band.buffers[name], **values)})

    return corrupt


def nodes(kind, change):
    """Sets the fields that `change` returns in each node of this kind in a band. None drops the node."""

    def edit(node):
        fields = change(node) if isinstance(node, kind) else {}
        return None if fields is None else structs.replace(node, **fields)

    return lambda band: structs.replace(band, body=_edited(band.body, edit))


def broken_rules(lowered):
    """The first fault of each rule that has one."""
    return {check.name: check.faults[0] for check in check_rules(lowered) if check.faults}
