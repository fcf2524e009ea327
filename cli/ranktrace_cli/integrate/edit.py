"""Adding the decorators, the import and `configure` to one file, and leaving every other byte as it is."""

from __future__ import annotations

import ast
import difflib
import importlib.util
import json
import re
from collections.abc import Sequence

import libcst as cst

from ranktrace import rules
from ranktrace.internal import InputError
from ranktrace_cli.integrate.plan_file import PlannedFunction, PlannedOperator, build_rule
from ranktrace_cli.integrate.scan import Function, Module, parse

_WRAPPER = re.compile(r"cache|memoi[sz]e|retry|backoff|jit$", re.IGNORECASE)
"""Decorators to go above: a cache hit is still a call, and a retried call is one call."""
_REGISTERS = re.compile(r"\.(get|post|put|patch|delete|route|api_route|websocket|task|command|register)$|tool$")


def edit(file: str, content: bytes, entries: Sequence[PlannedFunction], service: str | None) -> bytes:
    source = parse(file, content)
    alias = _alias(source)
    wanted = {entry.qualname: _decorator(entry, alias) for entry in entries if _needs_decorator(entry, source)}
    if not wanted and service is None:
        return content
    try:
        module = cst.parse_module(content)
    except cst.ParserSyntaxError as error:
        raise InputError(f"{file} cannot be edited: {error.message}. Upgrade libcst, or decorate it by hand.") from None
    if module.bytes != content:
        raise InputError(f"{file} has layout that an edit would not keep. Run a formatter on it, and plan again.")
    module = module.visit(_AddDecorators(wanted))
    try:
        edited = _with_preamble(module, alias, service).bytes
    except UnicodeEncodeError as error:
        odd = error.object[error.start : error.end]
        raise InputError(f"{file} is in {module.encoding}, which has no {odd!r}. Change that in the plan.") from None
    parse(file, edited)
    return edited


def diff(file: str, before: bytes, after: bytes) -> str:
    old, new = (importlib.util.decode_source(content).removesuffix("\n").split("\n") for content in (before, after))
    return "".join(f"{line}\n" for line in difflib.unified_diff(old, new, f"a/{file}", f"b/{file}", n=2, lineterm=""))


def _needs_decorator(entry: PlannedFunction, source: Module) -> bool:
    function = source.functions.get(entry.qualname)
    if function is None:
        has = ", ".join(list(source.functions)[:30]) or "none"
        raise InputError(f"{entry.file} has no function {entry.qualname}. Mend the plan; the file has: {has}.")
    if isinstance(entry, PlannedOperator) and entry.rule:
        _check_arguments(entry.rule, function)
    if function.declared is None:
        return True
    planned = (entry.kind if isinstance(entry, PlannedOperator) else "pipeline", entry.name)
    if planned != function.declared or entry.candidates or (isinstance(entry, PlannedOperator) and entry.rule):
        raise InputError(
            f"{entry.function} already has a ranktrace decorator, which is never rewritten. Change that by hand, and "
            "give the plan's entry only its kind and name."
        )
    return False


def _check_arguments(rule: str, function: Function) -> None:
    unknown = set(rules.arguments_of(build_rule(rule)).values()).difference(function.parameters)
    if unknown and function.node.args.kwarg is None:
        has = ", ".join(function.parameters) or "none"
        raise InputError(f"the rule of {function.key} reads the argument {min(unknown)!r}. Name one it has: {has}.")


def _alias(source: Module) -> str:
    """A name for the package that means nothing else in this file."""
    ours = {name for name, target in source.imports.items() if target == "ranktrace"}
    taken = set(source.imports) - ours
    for node in ast.walk(source.tree):
        match node:
            case ast.Name(name, context) if name not in ours or not isinstance(context, ast.Load):
                taken.add(name)
            case ast.arg(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                taken.add(name)
    return next(name for name in (*sorted(ours), "rt", "ranktrace", "_ranktrace") if name not in taken)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _decorator(entry: PlannedFunction, alias: str) -> str:
    arguments = []
    if entry.name != entry.qualname.rpartition(".")[2]:
        arguments.append(f"name={_quoted(entry.name)}")
    if entry.candidates:
        arguments.append(f"candidates={_bare(entry.candidates)}")
    if not isinstance(entry, PlannedOperator):
        return f"{alias}.pipeline({', '.join(arguments)})" if arguments else f"{alias}.pipeline"
    if entry.rule:
        arguments.append("rule=" + re.sub(r"\brt\.", f"{alias}.", _bare(entry.rule)))
    if entry.required:
        arguments.append("required=True")
    return f"{alias}.operator({', '.join([_quoted(str(entry.kind)), *arguments])})"


def _bare(code: str) -> str:
    """Without a comment after it, which would swallow the decorator's closing bracket."""
    code = code.strip()
    return ast.get_source_segment(code, ast.parse(code, mode="eval").body) or code


class _AddDecorators(cst.CSTTransformer):
    def __init__(self, wanted: dict[str, str]) -> None:
        self._wanted = wanted
        self._scope: list[str] = []

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self._scope.append(node.name.value)

    def leave_ClassDef(self, original_node: cst.ClassDef, updated_node: cst.ClassDef) -> cst.ClassDef:
        self._scope.pop()
        return updated_node

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self._scope.append(node.name.value)

    def leave_FunctionDef(self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef) -> cst.FunctionDef:
        source = self._wanted.get(".".join(self._scope))
        self._scope.pop()
        decorators = list(updated_node.decorators)
        names = [cst.Module([]).code_for_node(each.decorator).partition("(")[0] for each in decorators]
        if source is None or any(name.endswith("overload") for name in names):
            return updated_node
        # A route keeps the function that it was handed, so ours must be below it.
        floor = max((at + 1 for at, name in enumerate(names) if _REGISTERS.search(name)), default=0)
        place = next((at for at in range(floor, len(names)) if _WRAPPER.search(names[at])), len(names))
        decorators.insert(place, cst.Decorator(cst.parse_expression(source)))
        return updated_node.with_changes(decorators=decorators)


def _with_preamble(module: cst.Module, alias: str, service: str | None) -> cst.Module:
    body = list(module.body)
    start = int(module.get_docstring() is not None)
    # Imports may follow other statements, such as a change to sys.path, but ours must precede every definition.
    head = next((at for at, statement in enumerate(body) if _defines(statement)), len(body))
    imports = [at for at in range(start, head) if _imports(body[at])]
    end = imports[-1] + 1 if imports else start
    wanted = "import ranktrace" + ("" if alias == "ranktrace" else f" as {alias}")
    present = any(module.code_for_node(body[at].body[0]) == wanted for at in imports)  # type: ignore[index]
    lines = [] if present else [wanted]
    if service is not None:
        lines.append(f"{alias}.configure(service={_quoted(service)})")
    gap = [cst.EmptyLine()]
    added = [
        cst.parse_statement(line).with_changes(leading_lines=gap if end or at else []) for at, line in enumerate(lines)
    ]
    if added and end < len(body) and not body[end].leading_lines:
        body[end] = body[end].with_changes(leading_lines=gap * (1 + _defines(body[end])))
    return module.with_changes(body=[*body[:end], *added, *body[end:]])


def _imports(statement: cst.BaseStatement) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Import | cst.ImportFrom)


def _defines(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.FunctionDef | cst.ClassDef):
        return True
    return not isinstance(node, cst.SimpleStatementLine | cst.BaseExpression) and any(map(_defines, node.children))
