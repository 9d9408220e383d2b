"""The loops and branches around a line, by which `explain` tells an extra call from a skip."""

import ast
import functools
import linecache
import warnings
from collections.abc import Sequence
from typing import Any

_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@functools.lru_cache(maxsize=4096)
def around(file: str, line: int) -> str:
    """The end of a frame's line, as src/checker/trace/frames.h describes it."""
    loop = (0, 0)
    alternatives: list[int] = []
    node = _tree_of(file)
    while node := node and next((n for n in _parts_of(node) if _holds([n], line)), None):
        if isinstance(node, _FUNCTIONS):
            loop, alternatives = (0, 0), []
        elif isinstance(node, _LOOPS):
            loop = _span([node])
        elif isinstance(node, ast.If) and node.orelse:
            for own, other in ((node.body, node.orelse), (node.orelse, node.body)):
                if _holds(own, line):
                    alternatives += _span(other)
    numbers = (*loop, *alternatives)
    return "\t" + " ".join(map(str, numbers)) if any(numbers) else ""


@functools.lru_cache(maxsize=16)
def _tree_of(file: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return None


def _parts_of(node: ast.AST) -> list[ast.AST]:
    """Its children, or theirs for those that have no lines, such as the cases of a `match`."""
    children = ast.iter_child_nodes(node)
    return [n for c in children for n in ([c] if hasattr(c, "lineno") else _parts_of(c))]


def _span(nodes: Sequence[Any]) -> tuple[int, int]:
    return nodes[0].lineno, nodes[-1].end_lineno


def _holds(nodes: Sequence[Any], line: int) -> bool:
    first, last = _span(nodes)
    return first <= line <= last
