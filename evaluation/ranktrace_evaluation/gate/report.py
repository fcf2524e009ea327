"""A comparison as sections of plain text, in the order that someone whose build just failed needs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ranktrace_evaluation.gate.changes import OPERATOR
from ranktrace_evaluation.gate.evidence import COST_HEADROOM
from ranktrace_evaluation.gate.figures import figure, percent
from ranktrace_evaluation.gate.pairs import TIE
from ranktrace_evaluation.gate.policy import COST
from ranktrace_evaluation.gate.results import Change, CheckResult, ComparedRun, Comparison
from ranktrace_evaluation.sentences import counted

_WAYS = 6
_QUERIES = 5
_CHANGES = 20
_TEXT = 60


@dataclass(frozen=True)
class Section:
    """Nothing here is escaped."""

    title: str = ""
    items: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    right: Sequence[int] = ()
    """The columns of numbers."""
    note: str = ""


def headline(result: Comparison) -> str:
    """The summary; for a BLOCK, with its remedy."""
    return result.reasons[0] if result.verdict == "BLOCK" else result.summary


def subtitle(result: Comparison) -> str:
    queries = ("a fixed suite of " if result.fixed_suite else "") + counted(result.n, "query", "queries")
    return f"Candidate {_run(result.candidate)} against baseline {_run(result.baseline)}, on {queries}."


def _run(run: ComparedRun) -> str:
    return f"{run.name} ({run.path or run.run})"


def sections(result: Comparison) -> Iterator[Section]:
    """What follows the headline. The warnings are left to each view."""
    if len(result.reasons) > 1:
        yield Section("Also in the way", result.reasons[1:])
    yield _checks(result)
    if not result.n:
        return
    yield _changes(result)
    if result.lost or result.gained:
        yield _losses(result)
    if any(len({*o.value}) + len({*o.recall}) + len({*o.candidates}) > 3 for o in result.operators):
        yield _operators(result)
    if (fallen := _queries(result)).rows:
        yield fallen


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], text: range, note: str = "") -> Section:
    """Without the columns that no row fills. Those outside `text` hold numbers."""
    kept = [column for column in range(len(header)) if any(row[column] for row in rows)]
    right = [place for place, column in enumerate(kept) if column not in text]
    return Section(title, (), [header[c] for c in kept], [[row[c] for c in kept] for row in rows], right, note)


def check_figures(check: CheckResult, confidence: float) -> dict[str, str]:
    """By column heading."""
    return {
        "baseline": figure(check.metric, check.baseline),
        "candidate": figure(check.metric, check.candidate),
        "change": figure(check.metric, check.delta, signed=True),
        f"{percent(2 * confidence - 1)} interval": _interval(check),
        "n": f"{check.n:,}" if check.n else "",
        "won/lost/tied": "" if check.wins is None else f"{check.wins}/{check.losses}/{check.ties}",
        "judged": _pair(check.judged, ".2f") if check.judged else "",
    }


def _interval(check: CheckResult) -> str:
    if check.interval is None:
        return ""
    low, high = (
        "unbounded"
        if end is None
        else f"{end:+z,.0%}"
        if check.interval_of == "increase"
        else figure(check.metric, end, signed=check.interval_of == "delta")
        for end in check.interval
    )
    return f"{low} to {high}"


def _checks(result: Comparison) -> Section:
    figures = [check_figures(check, result.confidence) for check in result.checks]
    rows = [[c.verdict, c.name, c.limit, *found.values()] for c, found in zip(result.checks, figures, strict=True)]
    notes = []
    if result.blocks and any(check.n for check in result.checks):
        notes.append("While the comparison is blocked, these figures decide nothing.")
    if result.verdict == "HOLD" and not result.fixed_suite:
        notes.append("If these queries are a fixed suite and not a sample, put `fixed_suite: true` in the policy.")
    if any(check.metric == COST and check.n for check in result.checks):
        bound = f", and its interval assumes that no search costs over {COST_HEADROOM} times the dearest seen"
        notes.append(f"Cost is an estimate from declared prices{'' if result.fixed_suite else bound}.")
    return _table("", ["", "check", "allows", *figures[0]], rows, range(3), " ".join(notes))


def _change(change: Change) -> str:
    if change.what.startswith(OPERATOR) and None in (change.baseline, change.candidate):
        return f"{'added' if change.candidate else 'removed'} {change.what} ({change.candidate or change.baseline})"
    return f"{change.what}: {change.baseline or 'none'} -> {change.candidate or 'none'}"


def _changes(result: Comparison) -> Section:
    items = list(map(_change, result.changes))
    if len(items) > _CHANGES:
        items[_CHANGES - 1 :] = [f"and {len(items) - _CHANGES + 1} more, which --json lists"]
    return Section("What changed", items or ["nothing that is recorded: no operator, parameter, revision or commit"])


def _losses(result: Comparison) -> Section:
    total = sum(loss.count for loss in result.lost)
    items = [f"{loss.count:,} {loss.reason}" for loss in result.lost[:_WAYS]]
    if rest := sum(loss.count for loss in result.lost[_WAYS:]):
        items.append(f"{rest:,} lost in other ways")
    left = counted(total, "relevant document") if total else "No relevant document"
    entered = f"{result.gained:,}" if result.gained else "none"
    return Section(f"{left} left the top {result.k}, and {entered} entered it", items)


def _pair(values: tuple[float | None, float | None], form: str) -> str:
    old, new = ("none" if value is None else format(value, form) for value in values)
    return new if old == new else f"{old} -> {new}"


def _operators(result: Comparison) -> Section:
    rows = [
        [o.name, o.kind, _pair(o.value, ".4f"), _pair(o.recall, ".4f"), _pair(o.candidates, ",.1f")]
        for o in result.operators
    ]
    return _table(
        "After each operator", ["operator", "kind", result.metric, "recall@all", "candidates"], rows, range(2)
    )


def _queries(result: Comparison) -> Section:
    metric = result.metric
    fallen = [query for query in result.queries if query.candidate[metric] < query.baseline[metric] - TIE]
    rows = [
        [
            query.query_id,
            _pair((query.baseline[metric], query.candidate[metric]), ".4f"),
            _short(query.query or "") if query.error is None else _short(f"failed: {query.error}"),
        ]
        for query in fallen[:_QUERIES]
    ]
    title = f"{counted(len(fallen), 'query', 'queries')} fell" + ("; the furthest" if len(fallen) > _QUERIES else "")
    return _table(title, ["query", metric, "text"], rows, range(3))


def _short(text: str) -> str:
    return text if len(text) <= _TEXT else f"{text[: _TEXT - 3]}..."
