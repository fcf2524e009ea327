"""What a piece of code seems to do to a list of candidates, judged by its form alone."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from ranktrace._code.helpers import Function
from ranktrace._code.source import Definition, called_name, names_in, nodes_of, parameters
from ranktrace._code.state import MUTATORS, holder_of, state_name
from ranktrace._code.values import constant
from ranktrace._description import UNKNOWN_NUMBER, Constant, Mark, Traits, field_number

ConstantOf = Callable[[ast.expr], Constant]
Loop = ast.For | ast.AsyncFor | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_SCORE = re.compile("score|sim(ilarity)?$|dist(ance)?$|relevance|confidence|logit", re.IGNORECASE)
_ID = re.compile("(^|_)(id|key|docno|docid|uid)$", re.IGNORECASE)
_OWN_ID = re.compile("_?id|chunk_id|doc_?id|docno", re.IGNORECASE)
_OF_PARENT = re.compile("parent|source|doc(ument)?_id", re.IGNORECASE)
_DIVERSIFIES = re.compile("mmr|marginal|diversi", re.IGNORECASE)
_SORTS = frozenset({"argsort", "most_common", "nlargest", "nsmallest", "sort", "sort_values", "sorted", "topk"})
_CUTS = {"head": 0, "islice": 1, "most_common": 0, "nlargest": 0, "nsmallest": 0}
"""With the place of the argument that says how many."""
_GROUPS = frozenset({"group_by", "groupby"})
_OF_GROUP = frozenset({"cumcount", "first", "head", "idxmax", "last", "nlargest", "nsmallest", "nth", "rank", "tail"})
_DISTINCT = frozenset({"drop_duplicates", "duplicated", "is_first_distinct", "unique"})
"""Methods of a table that choose among the rows that share a value."""
_AGGREGATES = frozenset({"max", "mean", "median", "min", "ptp", "softmax", "std", "stdev", "sum"})
UNDERSTOOD = _SORTS | {*_CUTS, "filter", "fromkeys", "reversed", "takewhile", "zip_longest"}
"""Calls that make a new list, in a way that traits tell."""
HARMLESS = frozenset(
    {"abs", "all", "any", "bool", "dict", "enumerate", "float", "format", "frozenset", "get", "getattr", "int", "items"}
    | {"join", "keys", "len", "list", "lower", "max", "min", "range", "repr", "round", "set", "split", "str", "strip"}
    | {"copy", "deepcopy", "model_copy", "replace", "sum", "tolist", "tuple", "type", "values", "zip"}
)
"""Calls that neither change what they are given nor keep it."""
LOGS = frozenset(
    {"add_event", "critical", "debug", "error", "exception", "info", "isinstance", "log", "pprint", "print", "warn"}
    | {"set_attribute", "warning"}
)
_COPIES = frozenset({"_replace", "dict", "replace"})
_ORDERINGS = (ast.Gt, ast.GtE, ast.Lt, ast.LtE)
_MOST_NUMBERS, _LARGEST = 8, 1000


def of_operator(
    function: Function,
    lists: Iterable[str],
    items: Iterable[str],
    constants: Mapping[str, Constant],
    *,
    deep: bool = True,
) -> Traits:
    """`lists` and `items` are its arguments that are candidates, or just one. `constants` says what the others are."""

    def constant_of(node: ast.expr) -> Constant:
        if isinstance(node, ast.Name) and node.id in constants:
            return constants[node.id]
        if (written := _literal(node)) is not None or getattr(node, "value", ()) is None:
            return written
        return constant(function.value_of(node))

    inner = {getattr(each, "name", None) for each in nodes_of(function.node)}
    survey = _Survey(
        function.node, constant_of, lambda call: call in function.helpers or called_name(call) in inner, lists, items
    )
    found = survey.traits()
    for helper, given in function.helpers.values() if deep else ():
        own = [name for name, each in given.items() if survey.is_given(each)]
        single = [name for name, each in given.items() if getattr(each, "id", None) in survey.items]
        traits = of_operator(helper, own, single, {name: constant_of(each) for name, each in given.items()})
        # One that gets no candidates may still sort and cut what is made of them, but its tests are of other things.
        found |= (
            traits
            if own or single or "sorts" in traits.marks
            else Traits(numbers=traits.numbers, reads=traits.reads, writes=traits.writes)
        )
    return found


def of_glue(node: ast.AST, constant_of: ConstantOf, known: Container[ast.AST]) -> Traits:
    """Of one loop, comprehension or call in a pipeline. Its other calls, and the `known` slices, are read elsewhere."""
    return _Survey(node, constant_of, lambda call: True, names_in(node), ()).traits(known)


def writes_scores(loop: ast.AST) -> bool:
    """Whether it may give new scores to the very candidates that it goes through."""
    own = names_in(getattr(loop, "target", loop))
    written = [each for each in ast.walk(loop) if isinstance(getattr(each, "ctx", None), ast.Store)]
    return any(names_score(field_name(each)) and state_name(holder_of(each)) in own for each in written)


def _literal(node: ast.AST) -> int | float | None:
    if (
        isinstance(node, ast.UnaryOp)
        and isinstance(node.op, ast.USub)
        and (inner := _literal(node.operand)) is not None
    ):
        return -inner
    value = getattr(node, "value", None)
    return value if isinstance(node, ast.Constant) and type(value) in (int, float) and abs(value) <= _LARGEST else None  # type: ignore[arg-type]


def field_name(node: ast.AST) -> str | int | None:
    """What `hit.score`, `hit["score"]`, `hit.get("score")` or `hit[1]` asks for."""
    if isinstance(node, ast.Call) and called_name(node) in ("get", "getattr", "float") and node.args:
        key = node.args[min(called_name(node) == "getattr", len(node.args) - 1)]
        return field_name(key) if called_name(node) == "float" else getattr(key, "value", None)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple) and node.slice.elts:
        column = getattr(node.slice.elts[-1], "value", None)  # `table.loc[rows, "score"]`
        return column if isinstance(column, str) else None
    if isinstance(node, ast.Subscript):
        return node.slice.value if isinstance(node.slice, ast.Constant) else _literal(node.slice)  # type: ignore[return-value]
    return node.attr if isinstance(node, ast.Attribute) else None


def names_score(field: object) -> bool:
    return field in (1, 2, -1) or (isinstance(field, str) and bool(_SCORE.search(field)))


def equal_goes_above(test: ast.cmpop, flipped: bool) -> bool:
    """For `value OP bound`, or with `flipped` for `bound OP value`."""
    return isinstance(test, ast.GtE | ast.Lt) != flipped


def changed_in(node: ast.AST) -> set[str]:
    """The variables that a piece of code assigns, or changes in place."""
    targets = [each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store | ast.Del)]
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call) and called_name(each) in MUTATORS]
    targets += [call.func.value for call in calls if isinstance(call.func, ast.Attribute)]
    return {name for target in targets if (name := state_name(holder_of(target)))}


def _is_content(field: object) -> bool:
    return field in (1, 2) or (isinstance(field, str) and not names_score(field) and not _ID.search(field))


def _compared_columns(call: ast.Call) -> list[ast.expr] | None:
    """The columns by whose values a table's method chooses among its rows, if it is such a method."""
    if not isinstance(method := call.func, ast.Attribute):
        return None
    if method.attr in _OF_GROUP:
        groups = method.value
        while isinstance(groups, ast.Attribute | ast.Subscript):
            groups = groups.value
        if not isinstance(groups, ast.Call) or called_name(groups) not in _GROUPS:
            return None
        call = groups
    elif method.attr not in _DISTINCT or getattr(method.value, "id", "") in ("np", "numpy", "torch"):
        return None
    given = [*call.args[:1], *(each.value for each in call.keywords if each.arg in ("by", "subset"))]
    return [column for each in given for column in getattr(each, "elts", [each])]


def _outside_loops(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Loop | Comprehension | ast.Lambda):
            yield child
            yield from _outside_loops(child)


class _Survey:
    def __init__(
        self,
        tree: ast.AST,
        constant_of: ConstantOf,
        is_read: Callable[[ast.Call], bool],
        lists: Iterable[str],
        items: Iterable[str],
    ) -> None:
        self._tree, self._constant_of, self._is_read = tree, constant_of, is_read
        self._marks: set[Mark] = set()
        self._cuts: list[Constant] = []
        self._thresholds: list[tuple[Constant, bool]] = []
        self._lists = set(lists)
        self._tables = set(lists)
        """Names of what came in and of what is made from it, any of which may be a table."""
        self.items = set(items)
        """Names of single candidates that came in."""
        self._each = bool(self.items)
        self._turning: set[str] = set(self.items)
        """Names that change with each turn of a loop."""
        self._scaled: list[Constant] = []
        self._targets: set[str] = set()
        self._incoming: set[str] = set()
        self._ranks: set[str] = set()
        self._seconds: set[str] = set()
        """The later members of unpacked tuples, which are usually scores."""
        self._assigned: dict[str, ast.expr] = {}
        self._reads: set[object] = set()
        self._writes: set[object] = set()
        self._rewritten: dict[object, int] = {}
        """The line after which a field of the candidates, or one of the lists, is no longer what came in."""

    def traits(self, known: Container[ast.AST] = ()) -> Traits:
        nodes = [node for node in ast.walk(self._tree) if node not in known]
        for node in nodes:
            if isinstance(node, ast.Assign | ast.Expr):
                self._note_writes(node)
        for node in nodes:
            if isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
                self._turning |= names_in(node.target) | (
                    changed_in(node) if not isinstance(node, ast.comprehension) else set()
                )
                self._bind(node.target, node.iter)
                self._targets |= names_in(node.target)
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self._assigned[node.targets[0].id] = node.value
                if isinstance(node.value, ast.Call | ast.Subscript) and self._is_table(node.value):
                    self._tables.add(node.targets[0].id)
            elif isinstance(node, ast.Assign) and getattr(node.value, "id", None) in self.items:
                self._unpack(node.targets[0])
        for node in nodes:
            self._look_at(node)
            self._look_at_fields(node)
        if isinstance(self._tree, Definition) and any(map(self._tests_length, _outside_loops(self._tree))):
            self._marks.add("branches")
        if any(map(self._reads_score, self._used(self._tree))):
            self._marks.add("reads_score")
        if any(isinstance(how, _ORDERINGS) for node in nodes for how in getattr(node, "ops", ())):
            self._marks.add("compares")
        # What a score is computed with, such as a weight or a constant.
        operands = [side for node in nodes if isinstance(node, ast.BinOp) for side in (node.left, node.right)]
        written = [*map(self._constant_of, operands), *map(_literal, nodes)]
        numbers = dict.fromkeys(each for each in written if type(each) in (int, float) and each not in (0, 1, -1))
        products = [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
        scaled = self._scaled + [each for node in products for each in map(self._constant_of, (node.left, node.right))]
        methods = {getattr(node.func, "attr", None) for node in nodes if isinstance(node, ast.Call)}
        found: Any = (
            sorted(self._marks),
            [cut for cut in self._cuts if cut is not None],
            self._thresholds,
            [
                *list(numbers)[:_MOST_NUMBERS],
                *(each for each in scaled if type(each) is str and each != UNKNOWN_NUMBER),
            ],
            *(
                sorted(field_number(each) for each in fields if _is_content(each))
                for fields in (self._reads - methods, self._writes)
            ),
        )
        return Traits(*(tuple(dict.fromkeys(each)) for each in found))

    def _look_at_fields(self, node: ast.AST) -> None:
        field, made = field_name(node), list[tuple[object, ast.expr]]()
        if field is not None and isinstance(getattr(node, "ctx", None), ast.Store):
            if (
                (holder := state_name(holder_of(node))) in self.items
                or holder in self._lists
                or holder in self._targets
            ):
                self._marks.add("in_place")
                self._writes.add(field)
        elif field is not None:
            self._reads.add(field)
        if isinstance(node, ast.Dict):
            made = [
                (key.value, value)
                for key, value in zip(node.keys, node.values, strict=True)
                if isinstance(key, ast.Constant)
            ]
        elif isinstance(node, ast.Call) and (called_name(node)[:1].isupper() or called_name(node) in _COPIES):
            made = [(keyword.arg, keyword.value) for keyword in node.keywords]
        self._writes.update(
            name for name, value in made if field_name(value) != name and not isinstance(value, ast.Dict)
        )

    def _tests_length(self, node: ast.AST) -> bool:
        """But for `if not hits`, where `hits` is what it was given."""
        tests = [node.test] if hasattr(node, "test") else []
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
            tests = node.values[:-1]
        for test in tests:
            asked = test.operand if isinstance(test, ast.UnaryOp) else test
            made = isinstance(self._assigned.get(getattr(asked, "id", "")), ast.List | ast.ListComp)
            lengths = [each for each in ast.walk(test) if isinstance(each, ast.Call) and called_name(each) == "len"]
            zero = isinstance(test, ast.Compare) and _literal(test.comparators[0]) == 0
            # Of several lanes, one that is empty may decide what becomes of the others.
            made |= len(self._lists) > 1 and self.is_given(asked)
            if made or any(not (zero and self.is_given(each.args[0])) for each in lengths if each.args):
                return True
        return False

    def _note_writes(self, statement: ast.Assign | ast.Expr) -> None:
        written: list[object] = []
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(statement.value, ast.ListComp):
                rebuilt = node in getattr(statement, "targets", ()) and not isinstance(statement.value.elt, ast.Name)
                written += [(node.id,)] * rebuilt
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                written.append(field_name(node))
            elif isinstance(node, ast.Call) and called_name(node) == "assign":
                written += [keyword.arg for keyword in node.keywords]
            written += [getattr(key, "value", None) for key in getattr(node, "keys", ())]
        for each in written:
            self._rewritten[each] = min(self._rewritten.get(each, math.inf), statement.end_lineno or 0)  # type: ignore[assignment]

    def is_given(self, node: ast.expr) -> bool:
        name = state_name(holder_of(node)) if isinstance(node, ast.Name | ast.Subscript) else None
        return name in self._lists and node.lineno <= self._rewritten.get((name,), math.inf)

    def _bind(self, target: ast.expr, over: ast.expr) -> None:
        parts = target.elts if isinstance(target, ast.Tuple) else []
        how = called_name(over) if isinstance(over, ast.Call) else ""
        self._seconds.update(name for part in parts[1:] if how != "enumerate" and (name := getattr(part, "id", None)))
        if isinstance(over, ast.Call) and how == "enumerate" and len(parts) == 2 and over.args:
            if names_in(over.args[0]) & self._lists:
                self._ranks |= names_in(parts[0])
            self._bind(parts[1], over.args[0])
        elif isinstance(over, ast.Call) and how == "zip":
            for part, each in zip(parts, over.args, strict=False):
                self._bind(part, each)
        elif self.is_given(over):
            self.items |= {target.id} if isinstance(target, ast.Name) else set()
            self._unpack(target)

    def _unpack(self, target: ast.expr) -> None:
        later = {name for part in getattr(target, "elts", ())[1:] if (name := getattr(part, "id", None))}
        self._incoming |= {name for name in later if len(later) == 1 or names_score(name) or len(name) == 1}
        self._reads.update(range(1, len(later) + 1) if len(later) > 1 else ())
        self._seconds |= later
        self._turning |= later

    def _used(self, node: ast.AST) -> Iterator[ast.AST]:
        """What is computed with or compared, as opposed to sorted by or just copied."""
        for name, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                copied = isinstance(node, ast.Dict | ast.keyword | ast.Tuple) or (
                    isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Name)
                )
                if isinstance(child, ast.AST) and not isinstance(child, ast.Lambda):
                    stored = isinstance(getattr(child, "ctx", None), ast.Store) and not isinstance(node, ast.AugAssign)
                    if not (copied or stored or name == "func"):
                        yield child
                    yield from self._used(child)

    def _reads_score(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._incoming
        is_column = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(field_name(node), str)
        return self._is_old_score(node) and (bool(names_in(node) & self.items) or (is_column and self._is_table(node)))

    def _is_table(self, node: ast.AST) -> bool:
        """Whether it is the candidates as a whole, or is made from them as in `hits.copy()` or `DataFrame(hits)`."""
        if isinstance(node, ast.Call):
            return self._is_table(node.args[0] if called_name(node) == "DataFrame" and node.args else node.func)
        if isinstance(node, ast.Attribute | ast.Subscript):
            return not isinstance(field_name(node), int) and self._is_table(node.value)
        return getattr(node, "id", None) in self._tables

    def _is_old_score(self, node: ast.AST) -> bool:
        field = field_name(node)
        return names_score(field) and getattr(node, "lineno", 0) <= self._rewritten.get(field, math.inf)

    def _look_at(self, node: ast.AST) -> None:
        if isinstance(node, ast.Call):
            self._look_at_call(node)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            # `hit.text[:200]` cuts no list.
            if field_name(node.value) and names_in(node.value) & self._turning:
                return
            if node.slice.upper:
                self._look_at_cut(node.slice.upper)
            elif node.slice.lower and isinstance(node.ctx, ast.Del):
                self._cuts.append(self._constant_of(node.slice.lower))
        elif isinstance(node, ast.BinOp) and any(
            getattr(side, "id", None) in self._ranks for side in (node.left, node.right)
        ):
            self._marks.add("reads_rank")
        elif isinstance(node, ast.comprehension):
            for test in node.ifs:
                self._look_at_test(test, changed_in(test))
        elif isinstance(node, Loop):
            self._look_at_loop(node)
        elif self._each and isinstance(node, ast.Compare) and self._compares_score(node):
            self._look_at_test(node, set())

    def _compares_score(self, node: ast.Compare) -> bool:
        return isinstance(node.ops[0], _ORDERINGS) and any(map(self._is_old_score, (node.left, *node.comparators)))

    def _look_at_cut(self, end: ast.expr) -> None:
        if isinstance(end, ast.Call) and called_name(end) == "min":  # `min(k, len(hits))` is `k`.
            others = [each for each in end.args if "len" not in names_in(each)]
            end = others[0] if len(others) == 1 else end
        if "len" in names_in(end):
            self._marks.update(("reads_rank", "branches"))
            return
        self._cuts.append(self._constant_of(end))
        if not isinstance(end, ast.Name):
            self._scaled += [self._constant_of(each) for each in ast.walk(end) if isinstance(each, ast.Name)]

    def _look_at_call(self, call: ast.Call) -> None:
        name = called_name(call)
        if (columns := _compared_columns(call)) is not None:
            names = [getattr(column, "value", None) for column in columns]
            by_id = any(isinstance(each, str) and _OWN_ID.fullmatch(each) for each in names)
            self._marks.add("dedupes" if by_id or not names else "accumulates")
            return
        if name in _SORTS:
            self._marks.add("sorts")
            keys = [each.value for each in call.keywords if isinstance(each.value, ast.Lambda)]
            if keys and any(map(self.is_given, (getattr(call.func, "value", call.func), *call.args))):
                own = [each for each in ast.walk(keys[0].body) if names_in(each) & {*parameters(keys[0])}]
                self._marks.update(["reads_score"] if any(map(self._is_old_score, own)) else [])
        if name in _CUTS and len(call.args) > _CUTS[name]:
            self._cuts.append(self._constant_of(call.args[_CUTS[name]]))
        if name in _AGGREGATES and len(call.args) < 2:
            self._marks.add("aggregates")
        if name in ("reversed", "shuffle", "sample"):
            self._marks.add("reads_rank")
        if name == "zip":
            self._marks.add("zips")
        if name == "fromkeys":
            self._marks.add("dedupes")
        if _DIVERSIFIES.search(name):
            self._marks.add("greedy")
        if name == "filter" and call.args and isinstance(test := call.args[0], ast.Lambda):
            self.items.update(parameters(test))
            self._turning.update(parameters(test))
            self._look_at_test(test.body, set())
        elif name in ("filter", "takewhile", "dropwhile", "filterfalse"):
            self._marks.add("filters")
        elif not (name in HARMLESS or name in UNDERSTOOD or name in MUTATORS or name in LOGS or name[:1].isupper()):
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            gets = any(getattr(each, "id", None) in self.items or self.is_given(each) for each in given)
            self._marks.update(["opaque"] if gets and not self._is_read(call) else [])

    def _look_at_loop(self, loop: Loop) -> None:
        inside = [each for statement in loop.body for each in ast.walk(statement)]
        calls = {called_name(each) for each in inside if isinstance(each, ast.Call)}
        counts = isinstance(loop, ast.While) or (isinstance(loop.iter, ast.Call) and called_name(loop.iter) == "range")
        if counts and calls & {"append", "add"} and calls & {"remove", "pop", "argmax", "argmin", "max", "discard"}:
            self._marks.add("greedy")
        fresh = {
            t.id for each in inside if isinstance(each, ast.Assign) for t in each.targets if isinstance(t, ast.Name)
        }
        fresh -= {name for name in fresh if name in self._assigned and name in names_in(self._assigned[name])}
        targets = [
            each.target for each in (loop, *inside) if isinstance(each, ast.For | ast.AsyncFor | ast.comprehension)
        ]
        carried = changed_in(loop) - fresh - set().union(*map(names_in, targets))
        for each in inside:
            if isinstance(each, ast.If):
                self._look_at_test(each.test, carried)
        if "setdefault" in calls:
            self._marks.add("dedupes")

    def _look_at_test(self, test: ast.expr, carried: set[str]) -> None:
        """`carried` are the variables that last from one candidate to the next."""
        if isinstance(test, ast.BoolOp | ast.UnaryOp):
            parts = test.values if isinstance(test, ast.BoolOp) else [test.operand]
            # `id not in best or score > best[id]` only chooses among the occurrences of an id.
            absent = isinstance(test.op, ast.Or) and isinstance(getattr(parts[0], "ops", [None])[0], ast.NotIn)
            for part in parts[:1] if absent and names_in(parts[0]) & names_in(parts[-1]) & carried else parts:
                self._look_at_test(part, carried)
            return
        compares = isinstance(test, ast.Compare) and len(test.ops) == 1
        left, how, right = (test.left, test.ops[0], test.comparators[0]) if compares else (test, None, test)  # type: ignore[attr-defined]
        reached = names_in(test).union(*(names_in(self._assigned[n]) for n in names_in(test) if n in self._assigned))
        if isinstance(how, ast.In | ast.NotIn) and names_in(right) & carried:
            self._marks.add("dedupes" if self._is_id(left) else "accumulates")
        elif isinstance(left, ast.Call) and called_name(left) == "len" and getattr(left.args[0], "id", None) in carried:
            self._cuts.append(self._constant_of(right))
        elif reached & carried or reached & self._ranks:
            if not (isinstance(test, ast.Call) and called_name(test) == "add"):
                self._marks.add("accumulates")
        elif isinstance(how, _ORDERINGS) and (self._is_score(left) or self._is_score(right)):
            flipped = not self._is_score(left)
            self._thresholds.append((self._constant_of(left if flipped else right), equal_goes_above(how, flipped)))
        elif reached & self._turning:
            self._marks.add("filters")

    def _is_score(self, node: ast.expr) -> bool:
        if not names_in(node) & self._turning:
            return False
        if isinstance(node, ast.Name):
            return node.id in self._seconds or names_score(node.id)
        return names_score(field_name(node))

    def _is_id(self, node: ast.expr) -> bool:
        node = self._assigned.get(node.id, node) if isinstance(node, ast.Name) else node
        field = field_name(node)
        if isinstance(field, str):
            return bool(_ID.search(field)) and not _OF_PARENT.search(field)
        return (field == 0 and not isinstance(getattr(node, "value", None), ast.Call)) or isinstance(node, ast.Name)
