"""Whether one function is an operator, and of which kind, from what was read and what was watched."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace
from typing import Literal

from ranktrace.internal import KINDS, TEXT_KINDS
from ranktrace_cli.integrate.behaviour import Behaviour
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
_ENCODED = "(q_|query_)?(terms?|tokens|keywords)|(\\w+_)?(vec|vector|embedding)|qvec"
_QUERY = re.compile(rf"q|(\w+_)?(quer(y|ies)|question)(_\w+)?|text|prompt|{_ENCODED}")
_REQUEST = re.compile(r"req|request|body|payload|params|message")
_LISTS = re.compile(
    r"(\w+_)?(hits|results|candidates|cands|docs|documents|passages|chunks|nodes|items|matches|lanes|lists|rankings?"
    r"|runs|ranked|scored)"
)
_SCALAR = re.compile(r"(str|bytes|int|float|bool|None|(np\.|numpy\.)?ndarray|[lL]ist\[(float|[lL]ist\[float\])\])")
TRANSFORMS = ("rerank", "fuse", "filter", "select", "expand")
_MAY_BE = {
    None: TRANSFORMS,
    "select": ("select", "filter", "rerank", "fuse"),
    "filter": ("filter", "select", "fuse"),
    "rerank": ("rerank", "select", "fuse"),
    "expand": ("expand", "fuse"),
    "fuse": ("fuse", "rerank", "filter"),
}
"""The kinds that can do what was seen. One call cannot tell a cut from a filter that happened to drop the tail."""
_UNREADABLE = (
    "It returned a list or a table in which no ids were found. Give `candidates`, such as: "
    'lambda hit: (hit["sku"], hit["score"])'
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


def names_encoded_query(name: str) -> bool:
    return bool(re.fullmatch(_ENCODED, name))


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
    encodes: bool = False
    """Its result is passed on as a query's vector or terms."""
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
    if seen.stray and read and read.kind == "retrieve":
        return Guess("retrieve", "low", "when watched it returned a ranking, of which nothing reached the result")
    if read is None or read.kind == "rewrite":
        return read and (replace(read, confidence="high") if seen.takes_text else None)
    if read.kind == "generate":
        return replace(read, confidence="high", reason=f"{read.reason}; {seen.account}") if seen.given else None
    unreadable = seen.returns == "objects" and (seen.blind or use.as_list or use.fed)
    questions = " ".join(filter(None, (read.unresolved, _UNREADABLE)))
    return replace(read, confidence="low", unresolved=questions) if unreadable else None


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
        return Guess(kind, "medium", f"its name suggests {kind}, and {source}")
    if not fed:
        if use.encodes and not use.as_list:
            return None
        if "retrieve" in kinds and (query or takes_request(function)):
            return Guess("retrieve", "medium", "named like a retriever, and it takes a query")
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
    kind = seen.kind
    if kind == "retrieve":
        if read and read.kind in TRANSFORMS and "retrieve" not in named_kinds(function):
            # What it was given could not be read, as with a generator, or came straight from a library.
            return replace(read, place=seen.place)
        return Guess("retrieve", "high" if seen.reached else "medium", seen.account, place=seen.place)
    by_name = next((each for each in named_kinds(function) if each in _MAY_BE[kind]), None)
    by_code = read.kind if read and read.kind in _MAY_BE[kind] else None
    if by_name or (by_code and kind in (None, "select")):
        chosen = by_name or by_code
        agreed = kind == chosen or (by_name and kind)
        reason = f"its {'name' if by_name else 'code'} suggests {chosen}; {seen.account}"
        return Guess(chosen, "high" if agreed else "medium", reason, place=seen.place)
    if kind is None:
        if read and read.kind is None and not seen.converts:
            return replace(read, reason=f"{seen.account}, unchanged", place=seen.place)
        return None
    how = {"fuse": "merged", "expand": "some new", "rerank": "in a new order or with new scores"}.get(kind, "in order")
    # Only a fusion makes one list of several. What one call did to a single list, other kinds could have done too.
    sure = kind == by_code or (kind == "fuse" and seen.reached)
    return Guess(kind, "high" if sure else "medium", f"{seen.account}, {how}", place=seen.place)
