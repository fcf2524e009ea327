"""Whether one function is an operator, and of which kind, from what was read and what was watched."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ranktrace.internal import KINDS, TEXT_KINDS
from ranktrace_cli.integrate.probe import WatchedCall, WatchedList
from ranktrace_cli.integrate.scan import Function

_ACCESS = "acl|permissions?|permitted|authori[sz]ed?|authori[sz]ation|tenant|entitle\\w*|access|visible|allowed"
_KINDS = {
    "rewrite": "rewrite\\w*|reformulate\\w*|rephrase|hyde|condense|spell\\w*"
    "|(expand|normali[sz]e|clean|correct|preprocess|translate|decompose) (query|question)|query expan\\w+",
    "rerank": "re ?rank\\w*|re ?scor\\w*|re ?order\\w*|cross ?encod\\w*|boost\\w*|mmr|diversif\\w*",
    "fuse": "rrf|fuse[rd]?|fusion|merge[rd]?|combiner?|blend|interleave",
    "filter": f"filter\\w*|de ?dup\\w*|threshold|exclude|drop|remove|prune|keep|only|unique|distinct|{_ACCESS}",
    "retrieve": "bm ?25\\w*|dense|sparse|lexical|keywords?|semantic|vectors?|knn|ann|splade|tf ?idf|full ?text|fts"
    "|faiss|elastic\\w*|opensearch|solr|qdrant|pinecone|weaviate|chroma|milvus|pgvector",
    "select": "top ?[kn]?|select\\w*|truncate|cut ?off|cut|limit|take|trim|paginate|pack",
    "expand": "expand\\w*|expansion|neighbou?rs?|related|parents?",
    "generate": "generat\\w+|answer\\w*|synthesi[sz]e\\w*|respond|llm",
}
_GENERAL = {
    "retrieve": "retriev\\w*|search\\w*|query|lookup|find|fetch|recall|candidates",
    "rerank": "rank\\w*|sort\\w*",
}
_HELPER = re.compile(
    r"(load|read|save|write|build|make|create|init|setup|index|ingest|add|tokeni[sz]e\w*|embed\w*|encode|parse|format"
    r"|render|print|log|show|serialize|to|as|is|has|can|validate|evaluate|eval|test|main|benchmark|chunk|split)\b"
)
_PLAIN_METHOD = re.compile(
    r"a?(call|run|apply|invoke|process|execute|forward|transform|search|retrieve|query|rank|rerank|fuse|filter|select"
    r"|rewrite|generate|expand|score|fetch|get|get relevant documents)"
)
_QUERY = re.compile(
    r"q|(\w+_)?(quer(y|ies)|question)(_\w+)?|text|prompt|terms?|tokens|keywords|vector|embedding|q_?vec"
)
_REQUEST = re.compile(r"req|request|body|payload|params|message")
_LISTS = re.compile(
    r"(\w+_)?(hits|results|candidates|cands|docs|documents|passages|chunks|nodes|items|matches|lanes|lists|rankings?"
    r"|runs|ranked|scored)"
)
_SCALAR = re.compile(r"(str|bytes|int|float|bool|None|(np\.|numpy\.)?ndarray|[lL]ist\[(float|[lL]ist\[float\])\])")
TRANSFORMS = ("rerank", "fuse", "filter", "select", "expand")
_UNREADABLE = (
    "It returned a list in which no ids were found. Give `candidates`, such as: lambda item: (item.key, item.weight)"
)


def words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return " ".join(spaced.replace("_", " ").lower().split())


def title(function: Function) -> str:
    """What it is called: by its class, where the method's own name says little."""
    if function.owner and _PLAIN_METHOD.fullmatch(words(function.name)):
        return words(function.owner.node.name).replace(" ", "_")
    return function.name.strip("_") or function.name


def named_kinds(function: Function) -> list[str]:
    """The kinds that its name suggests outright, likeliest first."""
    return _matching(_KINDS, function)


def hinted_kinds(function: Function) -> list[str]:
    """Those suggested by a general word such as `search`, which a whole pipeline may have too."""
    return _matching(_GENERAL, function)


def _matching(patterns: dict[str, str], function: Function) -> list[str]:
    names = words(function.name), words(title(function))
    found = (kind for name in names for kind, pattern in patterns.items() if re.search(rf"\b({pattern})\b", name))
    return list(dict.fromkeys(found))


def guards_access(function: Function) -> bool:
    return bool(re.search(rf"\b({_ACCESS})\b", words(title(function))))


def is_helper(function: Function) -> bool:
    special = function.name.startswith("__") and function.name != "__call__"
    attribute = any(name.endswith(("property", "contextmanager", "fixture")) for name in function.decorators)
    return special or attribute or not function.returned or bool(_HELPER.match(words(function.name)))


def takes_query(function: Function) -> bool:
    return any(map(names_query, function.parameters))


def names_query(name: str) -> bool:
    return bool(_QUERY.fullmatch(name))


def takes_request(function: Function) -> bool:
    """Whether a query may reach it under another name."""
    notes = [ast.unparse(note) for note in function.parameters.values() if note]
    returns = ast.unparse(function.node.returns) if function.node.returns else ""
    return (
        any(name.endswith(".route") for name in function.decorators)
        or any(map(_REQUEST.fullmatch, function.parameters))
        or any("Request" in note or "Query" in note for note in notes)
        or ("str" in notes and returns.startswith(("list", "List", "Sequence")))
    )


def takes_lists(function: Function) -> bool:
    return any(map(names_list, function.parameters))


def returns_no_list(function: Function) -> bool:
    """Whether it plainly returns text, a number, a verdict or a vector."""
    if function.node.returns is not None:
        return bool(_SCALAR.fullmatch(ast.unparse(function.node.returns).strip("'").removesuffix(" | None")))
    return all(map(_is_scalar, function.returned))


def returns_text(function: Function) -> bool:
    if function.node.returns is not None:
        return ast.unparse(function.node.returns) == "str"
    return any(map(_is_text, function.returned))


def _is_text(node: ast.expr) -> bool:
    match node:
        case ast.IfExp(_, first, second) | ast.BinOp(first, ast.Add(), second):
            return _is_text(first) or _is_text(second)
        case ast.Call(ast.Attribute(_, name)):
            return name in ("join", "strip", "lower", "format", "replace", "sub")
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _is_scalar(node: ast.expr) -> bool:
    match node:
        case ast.Constant() | ast.Compare() | ast.UnaryOp() | ast.BinOp(_, ast.Div() | ast.Mult()):
            return True
        case ast.Call(ast.Name(name), [_]):
            return name in ("str", "int", "float", "bool", "len", "sum", "any", "all", "max", "min")
        case ast.Call(ast.Attribute(_, "split" | "findall")):
            return True
    return _is_text(node)


def body_kind(function: Function) -> tuple[str, str] | None:
    """What its code seems to do to a list, and the sign of that."""
    calls = {function.module.full_name(node).rpartition(".")[2] for node in function.body if isinstance(node, ast.Call)}
    if calls & {"sorted", "sort", "argsort", "nlargest", "nsmallest", "most_common"}:
        return "rerank", "it sorts"
    loops = [node for node in function.body if isinstance(node, ast.For | ast.AsyncFor)]
    tests = any(isinstance(node, ast.comprehension) and node.ifs for node in function.body)
    if tests or "filter" in calls or any(isinstance(node, ast.If) for loop in loops for node in loop.body):
        return "filter", "it tests each item"
    if any(isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) for node in function.returned):
        return "select", "it returns a slice"
    return None


def only_converts(function: Function) -> bool:
    """Whether it returns one thing for each item, or a record of them."""
    return body_kind(function) is None and all(
        isinstance(node, ast.Dict) or (isinstance(node, ast.ListComp) and len(node.generators) == 1)
        for node in function.returned
    )


def names_list(name: str) -> bool:
    return bool(_LISTS.fullmatch(name))


def names_place(place: str) -> bool:
    """Of a record's field, written as `["hits"]` or `.hits`."""
    return names_list(place.strip('.[]"'))


@dataclass
class Behaviour:
    callees: list[str] = field(default_factory=list)
    takes_text: bool = False
    returns: str = "nothing"
    given: tuple[int, ...] = ()
    """The lengths of the candidate lists that it took."""
    returned: int | None = None
    """None if it returned no list of candidates."""
    place: str = ""
    kind: str | None = None
    """What it did to them. None if it left them as they were."""
    empty: bool = False
    """It only ever returned an empty list, which shows nothing."""

    @property
    def account(self) -> str:
        taken = f"took {'+'.join(map(str, self.given))} and " if self.given else ""
        return f"when watched it {taken}returned {'text' if self.returned is None else f'{self.returned} candidates'}"


def behaviours(calls: Sequence[WatchedCall]) -> dict[str, Behaviour]:
    known = _candidate_ids(calls)
    found = {call.function: Behaviour() for call in calls}
    made: set[str] = set()
    standing: set[frozenset[str]] = set()
    for call in calls:
        behaviour = found[call.function]
        if call.caller in found and call.function not in found[call.caller].callees:
            found[call.caller].callees.append(call.function)
        # A list that was passed in before any call had returned its members is a corpus or an allow-list.
        standing.update(ids for each in call.inputs if not (ids := frozenset(each.ranking.ids)) <= made)
        inputs = [
            each
            for each in call.inputs
            if known.intersection(each.ranking.ids) and frozenset(each.ranking.ids) not in standing
        ]
        outputs = [each for each in call.outputs if known.intersection(each.ranking.ids)]
        behaviour.takes_text |= call.takes_text
        if call.returns != "nothing":
            behaviour.returns = "other" if call.outputs and call.returns == "objects" else call.returns
        if outputs and behaviour.kind is None:
            output = outputs[0]
            behaviour.given = tuple(len(each.ranking.ids) for each in inputs)
            behaviour.returned, behaviour.place = len(output.ranking.ids), output.place
            behaviour.kind = _kind(inputs, output)
        elif behaviour.returned is None and inputs:
            behaviour.given = tuple(len(each.ranking.ids) for each in inputs)
        empty = any(not each.ranking.ids for each in call.outputs)
        behaviour.empty = behaviour.returned is None and (behaviour.empty or empty)
        for output in outputs:
            made.update(output.ranking.ids)
    return found


def _candidate_ids(calls: Sequence[WatchedCall]) -> set[str]:
    """Words, prompts and weights also come in lists. Candidates are those that end in a result, or travel with them."""
    outputs = [each for call in calls for each in call.outputs]
    final = [each for call in calls if call.caller is None for each in call.outputs]
    # A response may hold the query's words beside its hits.
    final = [*filter(_is_records, final)] or [each for each in final if names_place(each.place)] or final
    known = {id for each in (*final, *filter(_is_records, outputs)) for id in each.ranking.ids}
    for call in reversed(calls):
        for each in (*call.outputs, *call.inputs):
            if known.intersection(each.ranking.ids):
                known.update(each.ranking.ids)
    return known


def _is_records(listed: WatchedList) -> bool:
    if listed.shape.startswith("map") or listed.shape.endswith(":id") or not listed.ranking.ids:
        return False
    return listed.ranking.scores is not None or listed.shape != "list:dict" or listed.ranking.ids[0][:5] != "text:"


def _kind(inputs: Sequence[WatchedList], output: WatchedList) -> str | None:
    if len(inputs) != 1:
        return "fuse" if inputs else "retrieve"
    before, after = inputs[0].ranking, output.ranking
    if not set(after.ids) <= set(before.ids):
        return "expand"
    scores = dict(zip(before.ids, before.scores or (), strict=False))
    rest = iter(before.ids)
    rescored = any(scores.get(id) != score for id, score in zip(after.ids, after.scores or (), strict=False))
    if rescored or not all(id in rest for id in after.ids):
        return "rerank"
    if after.ids == before.ids:
        return None
    return "select" if after.ids == before.ids[: len(after.ids)] else "filter"


@dataclass(frozen=True)
class Guess:
    kind: str | None
    confidence: Literal["high", "medium", "low"]
    reason: str
    unresolved: str | None = None
    place: str = ""
    """Where the list is in what it returns."""

    @property
    def gives_candidates(self) -> bool:
        return self.kind not in TEXT_KINDS


@dataclass(frozen=True)
class Use:
    """How the rest of the code uses a function."""

    fed: int = 0
    """How many of its arguments are made from operators' results."""
    as_list: bool = False
    """Its result is an operator's list."""
    as_query: bool = False
    """Its result is a retriever's query."""
    relays: bool = False
    """It returns what a retriever does."""


def guess(function: Function, use: Use, seen: Behaviour | None) -> Guess | None:
    if function.declared:
        kind = function.declared[0]
        return Guess(kind, "high", "it is already decorated") if kind in KINDS else None
    read = _from_code(function, use)
    if seen is None or seen.empty or seen.returns == "stream":
        return read
    if seen.returned is not None:
        return _from_behaviour(function, seen, read)
    if read is None or read.kind == "rewrite":
        return read and (replace(read, confidence="high") if seen.takes_text else None)
    if read.kind == "generate":
        return replace(read, confidence="high", reason=f"{read.reason}; {seen.account}") if seen.given else None
    return replace(read, confidence="low", unresolved=_UNREADABLE) if seen.returns == "objects" else None


def _from_code(function: Function, use: Use) -> Guess | None:
    if is_helper(function):
        return None
    named, fed = named_kinds(function), use.fed
    kinds = [*named, *hinted_kinds(function)]
    query, lists = takes_query(function), bool(fed) or takes_lists(function)
    source = "it is given an operator's result" if fed else "it takes a list"
    if "rewrite" in named and query and not fed:
        return Guess("rewrite", "medium", "named like a query rewriter, and it takes a query")
    if use.as_query and query and returns_text(function):
        return Guess("rewrite", "low", "it takes a query, and returns the text that a retriever is given")
    if "generate" in named and fed:
        return Guess("generate", "medium", f"named like a generator, and {source}")
    if returns_no_list(function):
        return None
    if lists and (kind := next((kind for kind in kinds if kind in TRANSFORMS), None)):
        return Guess(kind, "high" if fed and kind in named else "medium", f"its name suggests {kind}, and {source}")
    if not fed:
        if "retrieve" in kinds and (query or takes_request(function)):
            sure = "retrieve" in named and query
            return Guess("retrieve", "high" if sure else "medium", "named like a retriever, and it takes a query")
        if query and (use.as_list or use.relays):
            how = "its result is an operator's list" if use.as_list else "it returns what a retriever does"
            return Guess("retrieve", "medium" if use.as_list else "low", f"it takes a query, and {how}")
        if query and not lists and body_kind(function) == ("rerank", "it sorts"):
            return Guess("retrieve", "low", "it takes a query, and sorts")
        return None
    if fed > 1:
        return Guess("fuse", "medium", f"it is given the results of {fed} operators")
    if sign := body_kind(function):
        return Guess(sign[0], "low", f"{source}, and {sign[1]}")
    if only_converts(function):
        return None
    return Guess(None, "low", source, "Its name and code do not say what it does to the list. Choose its kind.")


def _from_behaviour(function: Function, seen: Behaviour, read: Guess | None) -> Guess | None:
    named = named_kinds(function)
    kind = seen.kind
    if kind == "retrieve" and read and read.kind in TRANSFORMS:
        # What it was given could not be read, as with a generator.
        return replace(read, place=seen.place)
    if kind == "retrieve" or (named[:1] == ["retrieve"] and read and read.kind == "retrieve"):
        if not (read or seen.takes_text or takes_query(function) or takes_request(function)):
            return None
        if function.name.lstrip("_").startswith(("load", "read", "token")):
            return None
        return Guess("retrieve", "high", seen.account, place=seen.place)
    # One call cannot tell a filter that dropped the tail, or a reranker that kept the order, from a cut.
    by_name = next((each for each in named if each in TRANSFORMS), None)
    by_code = read.kind if read and read.kind in TRANSFORMS else None
    if by_name or (by_code and kind in (None, "select")):
        chosen = by_name or by_code
        agreed = kind == chosen or (by_name and kind)
        reason = f"its {'name' if by_name else 'code'} suggests {chosen}; {seen.account}"
        return Guess(chosen, "high" if agreed else "medium", reason, place=seen.place)
    if kind is None:
        if read and read.kind is None and not only_converts(function):
            return replace(read, reason=f"{seen.account}, unchanged", place=seen.place)
        return None
    how = {"fuse": "merged", "expand": "some new", "rerank": "in a new order or with new scores"}.get(kind, "in order")
    return Guess(kind, "high" if kind == by_code else "medium", f"{seen.account}, {how}", place=seen.place)
