"""What is recorded of one search. Everything here has passed redaction.

These are named tuples, not frozen dataclasses, because the caller's thread builds a few dozen for every search.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["rewrite", "retrieve", "fuse", "filter", "rerank", "expand", "route", "select", "generate"]
KINDS: tuple[str, ...] = get_args(Kind)
TEXT_KINDS = frozenset({"rewrite", "route", "generate"})
"""Operators of these kinds return text or a decision, never candidates."""

PIPELINE = -1
"""The position of the pipeline's own span, as a parent or as the source of an argument."""

MAX_CANDIDATES = 100_000
MAX_CALLS = 1_000

UNAVAILABLE = "(unavailable)"
"""Holds the rank of a candidate whose id other instrumentation lost. A list that has it is never complete."""

REQUESTS, ANSWERS = "requests", "answers"
"""Labels that link the parts of a search across services. The collector takes them off when it joins the parts."""

HYBRID_ARGUMENT = "hybrid_engine"
"""It names an engine, and marks a call as one hybrid request. Its lanes are inside it, if they were seen."""

build = tuple.__new__
"""`build(Call, (every, field))` takes half the time of `Call(...)`, which counts in the caller's thread."""


class Ranking(NamedTuple):
    """A list of candidates. Rank is position, from 1; an id may occur more than once."""

    ids: list[str]
    scores: list[float | None] | None = None
    """None when no candidate has a score."""
    omitted: int = 0
    """Candidates that followed these and were not recorded."""
    unfinished: bool = False
    """Nobody knows what else belongs in it: a generator was not read to its end, or an imported span was cut."""

    @property
    def complete(self) -> bool:
        return not self.omitted and not self.unfinished


Match = Literal["same", "copy", "rescored", "untraced", "unreadable"]


class Input(NamedTuple):
    """Where a list that an operator received, or that a pipeline returned, came from."""

    argument: str
    match: Match
    """`same`: the very list that was output. `copy`: an equal one. `rescored`: the same ids with other scores or
    none. `untraced`: no earlier output has these ids in this order. `unreadable`: its candidates are unknown."""
    sources: tuple[int, ...]
    """Positions of all the calls whose output it could be, in order. More than one means ambiguous."""
    shape: str


def equal_list(
    argument: str,
    ranking: Ranking,
    shape: str,
    outputs: Mapping[int, Ranking],
    *,
    same: Container[int] = (),
    rescored: Container[int] = (),
) -> Input | None:
    """The edge from those `outputs`, by position, that have these ids in this order.

    The calls in `same` returned this very object, and those in `rescored` have scores that their list does not carry.
    """
    ids, scores, omitted, unfinished = ranking
    # A whole list that equals the start of an unfinished stream was cut by whoever stopped reading.
    alike = [at for at, o in outputs.items() if o.ids == ids and o.omitted == omitted and unfinished >= o.unfinished]
    equal = [at for at in alike if _equal_scores(outputs[at].scores, scores)]
    if identical := [at for at in equal if at in same]:
        return Input(argument, "same", tuple(identical), shape)
    # Bare ids could have been taken from any list with these ids, scored or not.
    if equal and (scores is not None or equal == alike) and not any(at in rescored for at in equal):
        return Input(argument, "copy", tuple(equal), shape)
    return Input(argument, "rescored", tuple(alike), shape) if alike else None


def _equal_scores(one: list[float | None] | None, other: list[float | None] | None) -> bool:
    if one is None or other is None or one == other:
        return one == other
    return all(a == b or (a != a and b != b) for a, b in zip(one, other, strict=True))  # NaN is equal to NaN.


Origin = Literal["default", "pipeline", "output", "elsewhere"]


class Argument(NamedTuple):
    """An argument that is not a list of candidates."""

    name: str
    origin: Origin
    value: str | None = None
    """As JSON. None for the query or an operator's text, which are stored once, and for what JSON cannot hold."""
    sources: tuple[int, ...] = ()
    """Positions of the calls whose output it equals, and PIPELINE if it equals an argument of the pipeline."""
    faithful: bool = True
    """False when `value` does not tell the real value: it was redacted, or is an object."""
    fresh: bool | None = False
    """For an unfaithful value: it differs from that of the process's previous search. None in the first search."""


Flag = Literal[
    "required",
    "side_effects",
    "bypass",
    "step",
    "undeclared",
    "echo",
    "unfinished",
    "answer",
    "remote",
    "imported",
    "unsure",
]
"""`bypass`: has a bypass function. `step`: a `with` block. `undeclared`: may read any local of the pipeline.
`echo`: a rewrite that returned the text it was given. `unfinished`: still running when the search ended.
`answer`: the `generate` call whose input is the final ranking. `remote`: another service ran it.
`imported`: on the pipeline of a search that other instrumentation recorded.
`unsure`: its output could not be matched with its input, so nobody knows what it dropped."""


class Wiring(NamedTuple):
    """How a call was connected and configured. It seldom differs between searches, so it is hashable and cached."""

    parent: int = PIPELINE
    """Position of the operator call that this one ran inside."""
    after: int = 0
    """The calls at positions below this had finished when this one had all of its arguments."""
    inputs: tuple[Input, ...] = ()
    arguments: tuple[Argument, ...] = ()
    result: Input | None = None
    """For the pipeline, and for an operator that called operators: where the list it returned came from."""
    shape: str = ""
    """Of the output, as `container:item`. The item is blank for an empty list."""
    rule: str | None = None
    """The declared rule, as JSON."""
    flags: tuple[Flag, ...] = ()
    cost: float = 0.0
    cost_per_candidate: float = 0.0
    code: str | None = None
    """For the pipeline: the `Description` of its code, as JSON."""


class Call(NamedTuple):
    """One call of an operator, or of the pipeline: one span."""

    position: int
    """Calls are numbered in the order they finished, so sources and nested calls come first."""
    name: str
    """The operator's name; `name#2` for its second call."""
    kind: str
    wiring: Wiring
    received: tuple[Ranking | None, ...]
    """One list for each of `wiring.inputs`, as it was on entry. None if unreadable, or if its span is missing."""
    output: Ranking | None
    """None if the call failed, returned text, or returned something unreadable."""
    cut: Ranking | None = None
    """Candidates that the operator scored and then cut, where it reports them."""
    text: str | None = None
    error: str | None = None
    start_ns: int = 0
    end_ns: int = 0
    span_id: int = 0
    parent_span_id: int = 0

    @property
    def operator(self) -> str:
        return self.name.partition("#")[0]

    @property
    def is_hybrid(self) -> bool:
        return any(argument.name == HYBRID_ARGUMENT for argument in self.wiring.arguments)

    @property
    def hides_lanes(self) -> bool:
        """Whether it is a hybrid request whose lanes were not seen."""
        return self.wiring.result is None and self.kind == "retrieve" and self.error is None and self.is_hybrid

    @property
    def milliseconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e6

    @property
    def given(self) -> set[str]:
        """The ids in those of its inputs that are known."""
        return set().union(*[ranking.ids for ranking in self.received if ranking is not None]) - {UNAVAILABLE}

    @property
    def dropped(self) -> set[str] | None:
        """Those that it did not return. None unless its output is known in full."""
        known = self.output is not None and self.output.complete and "unsure" not in self.wiring.flags
        return self.given.difference(self.output.ids) if known and self.output is not None else None

    @property
    def complete(self) -> bool:
        """Whether every list that went in and came out is known in full."""
        if self.error is not None or "unfinished" in self.wiring.flags or "unsure" in self.wiring.flags:
            return False
        for ranking in self.received if self.kind in TEXT_KINDS else (*self.received, self.output):
            if ranking is None or ranking.omitted or ranking.unfinished:
                return False
        return True


class Trace(NamedTuple):
    """One search."""

    id: str
    """32 hex digits: 12 of Unix milliseconds, then 20 at random. Ids sort by time, which the store relies on."""
    otel_trace_id: str
    service: str
    pipeline: str
    root: Call | None
    """The pipeline's own span; its output is the final ranking. None only while that span has not arrived."""
    calls: tuple[Call, ...]
    """By position. There are gaps only if spans are missing."""
    expected: int
    """How many operator calls the search made."""
    query: str | None = None
    query_intact: bool = True
    """False if redaction changed, cut or dropped the query."""
    labels: Mapping[str, Any] | None = None
    """`version`, `corpus`, `index`, `model`, and the user's `metadata`."""
    documents: Mapping[str, Mapping[str, Any]] | None = None
    """By id: the `parent` that a chunk names, and on request its `text` and `metadata`."""
    run: str | None = None
    query_id: str | None = None
    subject: Any = None
    """Where its code is, until a `Describer` has read that."""

    @property
    def ranking(self) -> Ranking | None:
        return self.root.output if self.root else None

    @property
    def parents(self) -> dict[str, str]:
        """The document of each chunk that names one."""
        documents = (self.documents or {}).items()
        return {id: parent for id, document in documents if type(parent := document.get("parent")) is str}

    @property
    def imported(self) -> bool:
        return self.root is not None and "imported" in self.root.wiring.flags

    @property
    def whole(self) -> bool:
        """Whether every span is here."""
        return self.root is not None and len(self.calls) == self.expected

    @property
    def complete(self) -> bool:
        """Whether every span is here, no call failed, and every list is known in full."""
        return self.root is not None and self.whole and self.root.complete and all(c.complete for c in self.calls)


class Feedback(NamedTuple):
    """A click on, or a judgment of, one document of a production search."""

    id: str
    """Unique, so that a retry is stored once."""
    trace: str
    document: str
    kind: Literal["click", "judgment", "undo"]
    """An `undo` takes back the judgment that its id names."""
    grade: float
    time_ns: int


class HealthReport(NamedTuple):
    """One process's running totals. A later report from the same process replaces an earlier one."""

    process: str
    time_ns: int
    counts: Mapping[str, int]
