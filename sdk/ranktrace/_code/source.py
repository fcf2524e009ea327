"""The syntax tree of running code. A file may have been edited since it was imported, so the two are compared."""

from __future__ import annotations
import __future__

import ast
import linecache
import warnings
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath
from types import CodeType
from typing import NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FILE = "ranktrace-source"
_MAX_LINES = 10_000


class Source(NamedTuple):
    node: Definition | ast.Module
    checksum: int
    """It does not depend on the layout, or on the place in the file."""


@lru_cache(maxsize=1024)
def source_of(code: CodeType, filename: str) -> Source | None:
    """Code objects are equal whatever their files, so the file's name is part of the key."""
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)
    try:
        if not 0 < len(lines) <= _MAX_LINES:
            return None
        tree, functions = _parsed("".join(lines))
        if not _compiles_to(tree, code):
            return None
    except (SyntaxError, ValueError):
        return None
    if code.co_name == "<module>":
        return Source(tree, 0)
    found = [node for node in functions.get(code.co_name, ()) if _first_line(node) == code.co_firstlineno]
    if len(found) > 1:
        found = sorted((node for node in found if _spans(node, code)), key=lambda node: -node.col_offset)
    return Source(found[0], zlib.crc32(ast.dump(found[0]).encode())) if found else None


@lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[ast.Module, dict[str, list[Definition]]]:
    # Python gave any warning about this source when it was imported.
    warnings.filterwarnings("ignore", module=_FILE)
    tree, functions = ast.parse(text, _FILE), dict[str, list[Definition]]()
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            functions.setdefault(getattr(node, "name", "<lambda>"), []).append(node)
    return tree, functions


def _compiles_to(tree: ast.Module, code: CodeType) -> bool:
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    # A notebook compiles a statement at a time, which gives other instructions than a whole file does.
    own = [node for node in tree.body if _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)]
    return code in _compiled(tree, flags) or code in _compiled(ast.Module(own, []), flags)


@lru_cache(maxsize=8)
def _compiled(tree: ast.Module, flags: int) -> list[CodeType]:
    return list(_nested(compile(tree, _FILE, "exec", flags, dont_inherit=True)))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _spans(node: Definition, code: CodeType) -> bool:
    """Whether it is the one, of several lambdas on a line, that the code was compiled from."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    places = [((a or 0, c or 0), (b or 0, d)) for a, b, c, d in code.co_positions() if d]
    named = tuple(each.arg for each in (*node.args.posonlyargs, *node.args.args))
    return named == code.co_varnames[: code.co_argcount] and all(start <= a and b <= end for a, b in places)


def place_of(code: CodeType) -> str:
    return f"{code.co_name} in {PurePath(code.co_filename).name}"


def parameters(node: Definition) -> list[str]:
    given = node.args
    return [a.arg for a in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if a]


def called_name(node: ast.Call) -> str:
    """The last part of the name that a call goes by."""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


@lru_cache(maxsize=256)
def nodes_of(function: ast.AST) -> list[ast.AST]:
    return list(ast.walk(function))


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
