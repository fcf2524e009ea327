"""A comparison as text, Markdown and JUnit XML, in the order that someone whose build just failed needs it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from ranktrace.internal import InputError
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.gate.comparability import OPERATOR, TIE
from ranktrace_evaluation.gate.policy import COST
from ranktrace_evaluation.gate.results import (
    CheckResult,
    ComparedRun,
    Comparison,
    PipelineChange,
    Verdict,
    figure,
    percent,
)
from ranktrace_evaluation.gate.significance import COST_HEADROOM, gravest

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


def _change(change: PipelineChange) -> str:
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


_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_MARKUP = re.compile(r"[\\`*\[\]<|~$&]|(?<![^\W_])_|_(?![^\W_])|^[#>]|^[-+](?!\d)")
_NUMBERED = re.compile(r"^(\d+)([.)])(?= |$)")
# A code host links these even when they are escaped: mentions, issue numbers, addresses and emoji.
_LINKED = re.compile(r"@(?=[^\W\d])|(?<!\w)@|#(?=\d)|:(?=//|[\w+-]+:)|\bwww(?=\.)", re.IGNORECASE)
_LONGEST = 600


def comparison_markdown(result: Comparison) -> str:
    opening = [f"## Retrieval gate: {result.verdict}", _text(headline(result)), _text(subtitle(result))]
    parts = list(sections(result))
    if result.warnings:
        parts.insert(1 + (len(result.reasons) > 1), Section("Warnings", result.warnings))
    return "\n\n".join([*opening, *(block for section in parts for block in _blocks(section))]) + "\n"


def _blocks(section: Section) -> Iterator[str]:
    if section.title:
        yield f"### {_text(section.title)}"
    if section.items:
        yield "\n".join(f"- {_text(item)}" for item in section.items)
    if section.rows:
        rule = "|" + "".join("--:|" if column in section.right else "---|" for column in range(len(section.header)))
        yield "\n".join([_row(section.header), rule, *map(_row, section.rows)])
    if section.note:
        yield _text(section.note)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    line = _UNPRINTABLE.sub(" ", text).strip()
    line = line if len(line) <= _LONGEST else f"{line[:_LONGEST]}..."
    escaped = _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", line))
    return _LINKED.sub(r"\g<0>&#8203;", escaped)


_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def comparison_junit(result: Comparison, fail_on: Collection[Verdict]) -> str:
    """It shows a failure exactly when the build fails. Any other verdict short of PASS is a skip."""
    comparable: Verdict = "BLOCK" if result.blocks else "PASS"
    cases = [("the runs are comparable", comparable, "\n".join(result.blocks), subtitle(result))]
    for check in result.checks:
        details = [f"{name}: {value}" for name, value in check_figures(check, result.confidence).items() if value]
        if check.name == result.metric:
            details += [f"left the top {result.k}: {loss.count:,} {loss.reason}" for loss in result.lost]
        cases.append((f"{check.name} allows {check.limit}", check.verdict, check.reason, "\n".join(details)))
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="ranktrace", tests=str(len(cases)))
    for name, verdict, reason, figures in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="ranktrace.gate", name=name)
        if verdict != "PASS":
            failing = verdict in fail_on
            tag = "skipped" if not failing else "error" if verdict == "BLOCK" else "failure"
            outcome = ElementTree.SubElement(case, tag, message=f"{verdict}: {reason}")
            outcome.text = f"{reason}\n{figures}"
        else:
            ElementTree.SubElement(case, "system-out").text = figures
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    if result.warnings:
        ElementTree.SubElement(suite, "system-err").text = "\n".join(f"warning: {each}" for each in result.warnings)
    ElementTree.indent(root)
    text = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


EXIT_CODES: Mapping[Verdict, int] = {"PASS": 0, "FAIL": 1, "HOLD": 3, "BLOCK": 4}


def parse_fail_on(given: str | Iterable[str] | None) -> frozenset[Verdict]:
    """Names of verdicts, in any case and joined by commas or not; or `none`. By default, all but PASS."""
    failing = {verdict for verdict, code in EXIT_CODES.items() if code}
    if given is None:
        return frozenset(failing)
    joined = given if isinstance(given, str) else ",".join(given)
    names = {name.strip().upper() for name in joined.split(",")}
    if names != {"NONE"} and not names <= failing:
        raise InputError(f"cannot fail on {joined!r}. Give some of fail, hold and block, joined by commas; or none.")
    return frozenset(verdict for verdict in failing if verdict in names)


def build_verdict(result: Comparison, fail_on: frozenset[Verdict]) -> Verdict:
    """The gravest verdict that fails the build, so that a tolerated BLOCK on one check hides no FAIL on another."""
    return gravest(["PASS", *(check.verdict for check in result.checks if check.verdict in fail_on)])
