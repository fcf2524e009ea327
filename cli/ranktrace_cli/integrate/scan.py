"""Reading a project's Python files without running them: its functions, and the calls between them."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_cli.integrate.plan_file import digest
from ranktrace_cli.project import Project, is_environment

MAX_FILES = 5_000
MAX_BYTES = 1_000_000
_OTHER_FOLDERS = re.compile(r"\..*|tests?|__pycache__|build|dist|venv|vendor|third_party|migrations")
_OTHER_FILES = re.compile(r"(\..*|test_.*|.*_test|tests|conftest|setup)\.py")

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_BUILT_IN = frozenset(name for kind in (str, list, dict, set) for name in dir(kind))
_DEPTH = 6
_MOST_NAMESAKES = 8
"""Where more classes have a method of one name, such as `run`, the name says nothing."""
_RUNNERS = ("submit", "to_thread", "run_in_executor", "run_in_threadpool", "run_sync", "map", "spawn", "start_soon")
_GROWERS = ("append", "extend", "update", "insert", "add")


@dataclass(eq=False)
class Module:
    file: str
    digest: str
    tree: ast.Module
    imports: dict[str, str] = field(default_factory=dict)
    """The dotted name that each imported name stands for."""
    functions: dict[str, Function] = field(default_factory=dict)
    classes: dict[str, Class] = field(default_factory=dict)

    @property
    def dotted(self) -> str:
        return self.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    def full_name(self, node: ast.expr) -> str:
        """Of a name, an attribute or a call of one, with its import spelled out. Empty for anything else."""
        match node:
            case ast.Name(name):
                return self.imports.get(name, name)
            case ast.Attribute(value, name):
                return f"{self.full_name(value)}.{name}"
            case ast.Call(function):
                return self.full_name(function)
        return ""

    @cached_property
    def called(self) -> set[str]:
        return {self.full_name(node) for node in ast.walk(self.tree) if isinstance(node, ast.Call)}


@dataclass(eq=False)
class Class:
    module: Module
    node: ast.ClassDef
    methods: dict[str, Function] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    module: Module
    qualname: str
    node: Definition
    owner: Class | None

    @property
    def key(self) -> str:
        return f"{self.module.file}:{self.qualname}"

    @property
    def name(self) -> str:
        return self.node.name

    @cached_property
    def parameters(self) -> dict[str, ast.expr | None]:
        """With their annotations."""
        given = self.node.args
        every = (*given.posonlyargs, *given.args, *filter(None, [given.vararg]), *given.kwonlyargs)
        return {each.arg: each.annotation for each in every if each.arg not in ("self", "cls")}

    @cached_property
    def body(self) -> list[ast.AST]:
        """Every node in source order, but for those of functions defined inside."""
        return list(_within(self.node.body))

    @cached_property
    def returned(self) -> list[ast.expr]:
        values = (node.value for node in self.body if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom))
        return [value for value in values if value and not (isinstance(value, ast.Constant) and value.value is None)]

    @cached_property
    def decorators(self) -> list[str]:
        return [self.module.full_name(each) for each in self.node.decorator_list]

    @cached_property
    def declared(self) -> tuple[str, str] | None:
        """The kind, or "pipeline", and the name that a ranktrace decorator already gives it."""
        for node, decorator in zip(self.node.decorator_list, self.decorators, strict=True):
            if decorator in ("ranktrace.operator", "ranktrace.pipeline"):
                is_pipeline = decorator == "ranktrace.pipeline"
                given: dict[str | None, ast.expr] = {}
                if isinstance(node, ast.Call):
                    given = dict(zip(["name" if is_pipeline else "kind"], node.args, strict=False))
                    given |= {keyword.arg: keyword.value for keyword in node.keywords}
                texts = {name: str(value.value) for name, value in given.items() if isinstance(value, ast.Constant)}
                return "pipeline" if is_pipeline else texts.get("kind", ""), texts.get("name", self.name)
        return None


def read_project(project: Project) -> tuple[list[Module], list[str]]:
    """Its modules, and a note on each that could not be read."""
    modules, notes = [], []
    for path in _files(project.root):
        file = path.relative_to(project.root).as_posix()
        try:
            if path.stat().st_size > MAX_BYTES:
                notes.append(f"Skipped {file}, which is over {MAX_BYTES // 10**6} MB.")
            else:
                modules.append(parse(file, path.read_bytes()))
        except (InputError, OSError) as error:
            notes.append(f"Skipped: {error}")
    return modules, notes


def parse(file: str, content: bytes) -> Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = Module(file, digest(content), ast.parse(content, file))
        _gather(module, module.tree, "", None)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as Python: {error}. Fix it, or use the Python it needs.") from None
    return module


def _files(root: Path) -> list[Path]:
    found: list[Path] = []
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(
            name for name in folders if not _OTHER_FOLDERS.fullmatch(name) and not is_environment(Path(folder, name))
        )
        paths = (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
        found += (p for p in paths if not _OTHER_FILES.fullmatch(p.name) and p.is_file() and not p.is_symlink())
        if len(found) > MAX_FILES:
            raise InputError(f"{root} has over {MAX_FILES:,} Python files. Name the folder that holds the search.")
    return found


def _gather(module: Module, parent: ast.AST, prefix: str, owner: Class | None) -> None:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                module.imports[each.asname or top] = each.name if each.asname else top
        elif isinstance(node, ast.ImportFrom):
            package = module.file.split("/")[: -node.level] if node.level else []
            for each in node.names:
                module.imports[each.asname or each.name] = ".".join(filter(None, (*package, node.module, each.name)))
        elif isinstance(node, ast.ClassDef):
            module.classes[prefix + node.name] = inner = Class(module, node)
            _gather(module, node, f"{prefix}{node.name}.", inner)
        elif isinstance(node, Definition):
            module.functions[prefix + node.name] = function = Function(module, prefix + node.name, node, owner)
            if owner:
                owner.methods[node.name] = function
            _gather(module, node, f"{prefix}{node.name}.", None)
        elif not isinstance(node, ast.expr):
            _gather(module, node, prefix, owner)


def _within(nodes: list[ast.stmt]) -> Iterator[ast.AST]:
    waiting: list[ast.AST] = [*reversed(nodes)]
    while waiting:
        if not isinstance(node := waiting.pop(), Definition | ast.ClassDef):
            yield node
            waiting += reversed(list(ast.iter_child_nodes(node)))


class LibraryValue:
    """A value that was made by a library, so that its methods are not the project's."""


Meaning = Function | Class | Module | type[LibraryValue]
"""A class stands for its instances too, and anything for a collection of its like."""


class Resolver:
    def __init__(self, root: Path, modules: Sequence[Module]) -> None:
        self._folders = list(root.parts)
        self._classes = [each for module in modules for each in module.classes.values()]
        self._modules: dict[str, list[Module]] = defaultdict(list)
        for module in modules:
            parts = module.dotted.split(".")
            for start in range(len(parts)):
                self._modules[".".join(parts[start:])].append(module)
        self._methods: dict[str, list[Function]] = defaultdict(list)
        for owner in self._classes:
            for name, method in owner.methods.items():
                self._methods[name].append(method)
        self._made = {name.rpartition(".")[2] for module in modules for name in module.called}
        self._ancestors = cache(self._find_ancestors)
        self._subclasses = cache(self._find_subclasses)
        self._bindings = cache(_bindings)

    def callees(self, node: ast.expr, caller: Function) -> tuple[list[Function], bool]:
        """What calling this may run, and whether that is known by more than a method's name."""
        meanings = self._meanings(node, caller.module, caller, _DEPTH)
        found = [each for each in meanings if isinstance(each, Function)]
        if not (isinstance(node, ast.Name) and node.id[:1].isupper()):
            found += (
                method for each in meanings if isinstance(each, Class) for method in self._method(each, "__call__")
            )
        if found or meanings or not isinstance(node, ast.Attribute) or node.attr in _BUILT_IN:
            return list(dict.fromkeys(found)), len(set(found)) < 2
        alike = self._methods.get(node.attr, [])
        used = [each for each in alike if each.owner is not caller.owner and self._is_used(each)]
        return used if len(used) <= _MOST_NAMESAKES else [], False

    def _is_used(self, method: Function) -> bool:
        assert method.owner is not None
        return any(each.node.name in self._made for each in self._subclasses(method.owner))

    def _meanings(self, node: ast.expr | None, module: Module, scope: Function | None, depth: int) -> list[Meaning]:
        def of(*nodes: ast.expr | None) -> list[Meaning]:
            return list(dict.fromkeys(m for each in nodes for m in self._meanings(each, module, scope, depth)))

        match node if depth else None:
            case ast.Name("self" | "cls") if scope and scope.owner:
                return [scope.owner]
            case ast.Name(name):
                return self._named(name, module, scope, depth - 1)
            case ast.Attribute(value, name):
                return [found for each in of(value) for found in self._member(each, name, depth - 1)]
            case ast.Call(ast.Attribute(value, "values" | "items")):
                return of(value)
            case ast.Call(function, arguments):
                if module.full_name(function).endswith(("partial", "Depends")):
                    return [found for each in of(*arguments[:1]) for found in (each, *self._made_by(each, depth))]
                return [found for each in of(function) for found in self._made_by(each, depth)]
            case ast.Subscript(value, index):
                # An item of a collection, or an annotation such as list[Retriever].
                return [each for each in of(value, index) if each is not LibraryValue]
            case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items) | ast.BoolOp(_, items):
                return of(*items)
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                return of(left, right)
            case ast.Await(value):
                return of(value)
        return []

    def _made_by(self, callee: Meaning, depth: int) -> list[Meaning]:
        if not isinstance(callee, Function):
            return [callee]
        nodes = (_annotation(callee.node.returns), *callee.returned)
        found = (each for node in nodes for each in self._meanings(node, callee.module, callee, depth - 1))
        return [each for each in found if isinstance(each, Class)]

    def _named(self, name: str, module: Module, scope: Function | None, depth: int) -> list[Meaning]:
        prefix = f"{scope.qualname}." if scope else ""
        if found := module.functions.get(prefix + name) or module.classes.get(prefix + name):
            return [found]
        if name in (bindings := self._bindings(scope or module)):
            return [each for value in bindings[name] for each in self._meanings(value, module, scope, depth)]
        if scope:
            return self._named(name, module, module.functions.get(scope.qualname.rpartition(".")[0]), depth)
        return self._imported(module.imports[name], module, depth) if name in module.imports and depth else []

    def _imported(self, dotted: str, importer: Module, depth: int) -> list[Meaning]:
        parts = dotted.split(".")
        # The project's folder may be a package, whose name is then in its imports and not in its paths.
        inner = (parts[at:] for at in range(1, len(parts)) if self._folders[-at:] == parts[:at])
        for name in (parts, *inner):
            if whole := self._module(name, importer):
                return [whole]
            if parent := self._module(name[:-1], importer):
                return self._named(name[-1], parent, None, depth - 1)
        return [] if parts[0] == "typing" else [LibraryValue]

    def _module(self, parts: list[str], importer: Module) -> Module | None:
        found = [each for each in self._modules.get(".".join(parts), ()) if each is not importer]
        folders = importer.file.split("/")
        return max(found, key=lambda each: sum(map(str.__eq__, each.file.split("/"), folders)), default=None)

    def _member(self, owner: Meaning, name: str, depth: int) -> list[Meaning]:
        if isinstance(owner, Module):
            inner = self._module([*owner.dotted.split("."), name], owner)
            return [inner] if inner else self._named(name, owner, None, depth)
        if not isinstance(owner, Class):
            return [] if isinstance(owner, Function) else [LibraryValue]
        found: list[Meaning] = [*self._method(owner, name)]
        for each in () if found else self._ancestors(owner):
            for scope in (each, *each.methods.values()):
                inside = scope if isinstance(scope, Function) else None
                for value in self._bindings(scope).get(f"self.{name}" if inside else name, ()):
                    found += self._meanings(value, each.module, inside, depth)
        return found

    def _method(self, owner: Class, name: str) -> list[Function]:
        """The one that it has or inherits, and those that override it in classes that are used."""
        own = next(([each.methods[name]] for each in self._ancestors(owner) if name in each.methods), [])
        others = [each.methods[name] for each in self._subclasses(owner) if each is not owner and name in each.methods]
        return [method for method in (*own, *filter(self._is_used, others)) if method.returned]

    def _find_ancestors(self, start: Class) -> list[Class]:
        found = [start]
        for each in found:
            bases = (base.value if isinstance(base, ast.Subscript) else base for base in each.node.bases)
            meanings = (
                m for base in bases if isinstance(base, ast.Name) for m in self._named(base.id, each.module, None, 2)
            )
            found += [base for base in meanings if isinstance(base, Class) and base not in found]
        return found

    def _find_subclasses(self, base: Class) -> list[Class]:
        return [each for each in self._classes if base in self._ancestors(each)]


def _annotation(node: ast.expr | None) -> ast.expr | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        with contextlib.suppress(SyntaxError):
            return ast.parse(node.value, mode="eval").body
    return node


def _bindings(scope: Function | Class | Module) -> dict[str, list[ast.expr | None]]:
    """What each name, or each attribute of `self`, is assigned or annotated with."""
    found: dict[str, list[ast.expr | None]] = defaultdict(list)
    nodes: Sequence[ast.AST]
    if isinstance(scope, Function):
        nodes, given = scope.body, scope.node.args
        for name, annotation in scope.parameters.items():
            found[name].append(_annotation(annotation))
        for parameter, default in zip(reversed(given.args), reversed(given.defaults), strict=False):
            found[parameter.arg].append(default)
    else:
        nodes = scope.node.body if isinstance(scope, Class) else scope.tree.body
    for node in nodes:
        for target, value in assignments(node):
            for name in target_names(target):
                found[name].append(value)
        if isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)].append(_annotation(node.annotation))
    return dict(found)


def assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target that a node binds, and the value that it is bound to or drawn from."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            yield from zip(targets, values, strict=True)
        case ast.Assign(targets, value):
            yield from ((target, value) for target in targets)
        case ast.AnnAssign(target, _, value) if value:
            yield target, value
        case (
            ast.AugAssign(target, _, value)
            | ast.NamedExpr(target, value)
            | ast.For(target, value)
            | ast.AsyncFor(target, value)
            | ast.comprehension(target, value)
        ):
            yield target, value


def target_names(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(name):
            yield name
        case ast.Attribute(ast.Name("self"), name):
            yield f"self.{name}"
        case ast.Tuple(items) | ast.List(items):
            yield from (name for item in items for name in target_names(item))
        case ast.Starred(value):
            yield from target_names(value)


Origins = frozenset[Function]


@dataclass(frozen=True)
class CallSite:
    callee: Function
    arguments: tuple[tuple[str, Origins], ...]
    """For each argument, its parameter and the functions from whose results it is made."""
    certain: bool
    discarded: bool


@dataclass
class CallFlow:
    sites: list[CallSite] = field(default_factory=list)
    returns: Origins = frozenset()
    wrapped: dict[str, Origins] = field(default_factory=dict)
    """Where it returns a record, what each field is made from. The keys are code, such as `["hits"]` or `.hits`."""


class BodyWalk:
    """Goes through a body once, in source order. A branch's assignment stands from there on."""

    def __init__(self, function: Function, resolver: Resolver) -> None:
        self._function, self._resolver = function, resolver
        self._held: dict[str, Origins] = defaultdict(frozenset)
        self._results: dict[ast.Call, Origins] = {}
        self._discarded = {_awaited(node.value) for node in function.body if isinstance(node, ast.Expr)}
        self._flow = CallFlow()

    def run(self) -> CallFlow:
        for node in self._function.body:
            for target, value in assignments(node):
                origins = self._origins(value)
                for name in target_names(target):
                    self._held[name] = origins | (self._held[name] if isinstance(node, ast.AugAssign) else frozenset())
                if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
                    self._held[target.value.id] |= origins
            match node:
                case ast.Return(result) | ast.Yield(result) | ast.YieldFrom(result) if result:
                    self._flow.returns |= self._origins(result)
                    self._flow.wrapped |= {key: self._origins(item) for key, item in _fields(result).items()}
                case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _GROWERS:
                    self._held[name] |= self._origins(node)
                case ast.Call():
                    self._origins(node)
        return self._flow

    def _origins(self, node: ast.AST) -> Origins:
        if isinstance(node, ast.Name):
            return self._held[node.id]
        if isinstance(node, ast.Call):
            if node not in self._results:
                self._results[node] = self._call(node)
            return self._results[node]
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp):
            for loop in node.generators:
                self._held |= dict.fromkeys(target_names(loop.target), self._origins(loop.iter))
        return frozenset().union(*map(self._origins, ast.iter_child_nodes(node)))

    def _call(self, node: ast.Call) -> Origins:
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        arguments = tuple(map(self._origins, given))
        receiver = self._origins(node.func)
        callees, certain = self._resolver.callees(node.func, self._function)
        name = self._function.module.full_name(node.func).rpartition(".")[2]
        if not callees and name in _RUNNERS and len(given) > (at := int(name == "run_in_executor")):
            callees, certain = self._resolver.callees(given[at], self._function)
            arguments = arguments[at + 1 :] if callees else arguments
        if not callees:
            return receiver.union(*arguments) if name != "len" else frozenset()
        keywords = [keyword.arg or "" for keyword in node.keywords]
        for callee in callees:
            names = list(callee.parameters) or [""]
            star = names.index(callee.node.args.vararg.arg) if callee.node.args.vararg else len(names) - 1
            places = [*(names[min(at, star)] for at in range(len(arguments) - len(keywords))), *keywords]
            bound = tuple(zip(places, arguments, strict=False))
            self._flow.sites.append(CallSite(callee, bound, certain, node in self._discarded))
        return frozenset(callees)


def _awaited(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Await) else node


def _fields(node: ast.expr) -> dict[str, ast.expr]:
    match node:
        case ast.Dict(keys, values):
            named = ((key, value) for key, value in zip(keys, values, strict=True) if isinstance(key, ast.Constant))
            return {subscript(key.value): value for key, value in named}
        case ast.Tuple(values):
            return {subscript(at): value for at, value in enumerate(values)}
        case ast.Call(ast.Name("dict"), [], keywords):
            return {subscript(keyword.arg): keyword.value for keyword in keywords if keyword.arg}
        case ast.Call(ast.Name(name), [], keywords) if name[0].isupper():
            return {f".{keyword.arg}": keyword.value for keyword in keywords if keyword.arg}
    return {}


def subscript(key: object) -> str:
    return f'["{key}"]' if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
