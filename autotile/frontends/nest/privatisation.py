"""Moves the declaration of a scratch scalar into the loops that use it.

Declared once at the top, as C programmers do, one scalar would tie all iterations together.
"""

from __future__ import annotations

import ast
from functools import cache


def privatised(body: list[ast.stmt]) -> list[ast.stmt]:
    @cache
    def names(node: ast.AST) -> set[str]:
        return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}

    def homes(name: str, block: list[ast.stmt]) -> list[list[ast.stmt]] | None:
        """The innermost blocks that each set the scalar before any other use, and together hold all its uses."""
        users = [node for node in block if name in names(node) and not isinstance(node, ast.Assert)]
        loops = [node for node in users if isinstance(node, ast.For) and name not in names(node.iter)]
        inner = [homes(name, loop.body) for loop in loops]
        if len(loops) == len(users) and all(inner):
            return [home for found in inner for home in found or ()]
        match users[0]:
            case ast.Assign([ast.Name(target)], value) if target == name and name not in names(value):
                return [block]
        return None

    def visit(block: list[ast.stmt]) -> None:
        for place, node in reversed(list(enumerate(block))):
            match node:
                case ast.For(body=inner) | ast.If(body=inner):
                    visit(inner)
                case ast.AnnAssign(ast.Name(name), ast.Name() | ast.Attribute(), None):
                    later = block[place + 1 :]
                    if (found := homes(name, later)) and found[0] is not later:
                        del block[place]
                        for home in found:
                            home.insert(0, node)

    visit(body)
    return body
