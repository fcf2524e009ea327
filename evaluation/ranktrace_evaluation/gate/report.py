"""A comparison as text, Markdown and JUnit XML, in the order that someone whose build just failed needs it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from xml.etree import ElementTree

from ranktrace.internal import InputError
from ranktrace_evaluation import formats
from ranktrace_evaluation.findings.text import listed
from ranktrace_evaluation.formats import counted, exact_percent, shortened
from ranktrace_evaluation.gate.comparability import OPERATOR
from ranktrace_evaluation.gate.policy import COST
from ranktrace_evaluation.gate.results import (
    CheckResult,
    ComparedRun,
    Comparison,
    PipelineChange,
    Verdict,
    figure,
    severest,
)
from ranktrace_evaluation.gate.significance import COST_HEADROOM
from ranktrace_evaluation.sections import Section, Table, markdown
from ranktrace_evaluation.statistics import TIE

_WAYS = 6
_QUERIES = 5
_CHANGES = 20
_TEXT = 60


def headline(result: Comparison) -> str:
    """The summary; for a BLOCK, with its remedy."""
    return result.reasons[0] if result.verdict == "BLOCK" else result.summary


def subtitle(result: Comparison) -> str:
    queries = ("a fixed suite of " if result.fixed_suite else "") + formats.queries(result.n)
    return f"Candidate {_run(result.candidate)} against baseline {_run(result.baseline)}, on {queries}."


def _run(run: ComparedRun) -> str:
    return f"{run.name} ({run.path or run.run})"


def sections(result: Comparison) -> Iterator[Section]:
    """What follows the headline."""
    yield Section("Other reasons that it does not pass", items=result.reasons[1:])
    yield _checks(result)
    yield Section("Findings, which need no judgments", items=listed(result.findings))
    if result.n:
        yield _changes(result)
        if result.lost or result.gained:
            yield _losses(result)
        if any(len({*o.value}) + len({*o.recall}) + len({*o.candidates}) > 3 for o in result.operators):
            yield _operators(result)
        yield _queries(result)


def comparison_markdown(result: Comparison) -> str:
    opening = Section(sentences=[headline(result), subtitle(result)])
    return markdown([opening, *sections(result)], f"Retrieval gate: {result.verdict}")


def _figures(check: CheckResult, confidence: float) -> dict[str, str]:
    """By column heading."""
    return {
        "baseline": figure(check.metric, check.baseline),
        "candidate": figure(check.metric, check.candidate),
        "change": figure(check.metric, check.delta, signed=True),
        f"{exact_percent(2 * confidence - 1)} interval": _interval(check),
        "queries": f"{check.n:,}" if check.n else "",
        "win/loss/tie": "" if check.wins is None else f"{check.wins}/{check.losses}/{check.ties}",
        "judged": _pair(check.judged, "{:.2f}".format) if check.judged else "",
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
    rows = [
        {"": check.verdict, "check": check.name, "allows": check.limit, **_figures(check, result.confidence)}
        for check in result.checks
    ]
    notes = []
    if result.blocks and any(check.n for check in result.checks):
        notes.append("While the comparison is blocked, these figures decide nothing.")
    if any(check.interval for check in result.checks):
        sure, both = exact_percent(result.confidence), exact_percent(2 * result.confidence - 1)
        notes.append(f"Each end of the {both} interval holds with {sure} confidence.")
    if result.verdict == "HOLD" and not result.fixed_suite:
        notes.append("If these queries are a fixed suite and not a sample, put `fixed_suite: true` in the policy.")
    if any(check.metric == COST and check.n for check in result.checks):
        bound = f", and its interval assumes that no search costs over {COST_HEADROOM} times the costliest seen"
        notes.append(f"Cost is an estimate from declared prices{'' if result.fixed_suite else bound}.")
    return Section(table=Table.of(rows, text=("", "check", "allows")), notes=notes, warnings=result.warnings)


def _change(change: PipelineChange) -> str:
    if change.what.startswith(OPERATOR) and None in (change.baseline, change.candidate):
        return f"{'added' if change.candidate else 'removed'} {change.what} ({change.candidate or change.baseline})"
    what = "evaluate's --k" if change.what == "k" else change.what
    return f"{what}: {change.baseline or 'none'} -> {change.candidate or 'none'}"


def _changes(result: Comparison) -> Section:
    items = list(map(_change, result.changes))
    if len(items) > _CHANGES:
        items[_CHANGES - 1 :] = [f"and {len(items) - _CHANGES + 1} more, which --json lists"]
    return Section(
        "What changed", items=items or ["No change of an operator, a parameter, a revision or the commit was recorded."]
    )


def _losses(result: Comparison) -> Section:
    total = sum(loss.count for loss in result.lost)
    items = [f"{loss.count:,} {loss.reason}" for loss in result.lost[:_WAYS]]
    if rest := sum(loss.count for loss in result.lost[_WAYS:]):
        items.append(f"{rest:,} lost in other ways")
    left = counted(total, "relevant document") if total else "No relevant document"
    entered = f"{result.gained:,}" if result.gained else "none"
    title = f"{left} left the top {result.k}, and {entered} entered it"
    return Section(title, items=items) if items else Section(sentences=[f"{title}."])


def _pair(values: tuple[float | None, float | None], form: Callable[[float], str] = formats.metric) -> str:
    old, new = ("none" if value is None else form(value) for value in values)
    return new if old == new else f"{old} -> {new}"


def _operators(result: Comparison) -> Section:
    rows = [
        {
            "operator": each.name,
            "kind": each.kind,
            result.metric: _pair(each.value),
            "recall@all": _pair(each.recall),
            "candidates": _pair(each.candidates, "{:,.1f}".format),
        }
        for each in result.operators
    ]
    return Section("After each operator", table=Table.of(rows, text=("operator", "kind")))


def _queries(result: Comparison) -> Section:
    metric = result.metric
    fallen = [query for query in result.queries if query.candidate[metric] < query.baseline[metric] - TIE]
    rows = [
        {
            "query": query.query_id,
            metric: _pair((query.baseline[metric], query.candidate[metric])),
            "text": shortened(query.query or "" if query.error is None else f"failed: {query.error}", _TEXT),
        }
        for query in fallen[:_QUERIES]
    ]
    title = f"{formats.queries(len(fallen))} fell" + ("; these fell most" if len(fallen) > _QUERIES else "")
    return Section(title, table=Table.of(rows, text=("query", metric, "text")))


_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def comparison_junit(result: Comparison, fail_on: Collection[Verdict]) -> str:
    """It shows a failure exactly when the build fails. Any other verdict short of PASS is a skip."""
    comparable: Verdict = "BLOCK" if result.blocks else "PASS"
    cases = [("the runs are comparable", comparable, "\n".join(result.blocks), subtitle(result))]
    for check in result.checks:
        details = [f"{name}: {value}" for name, value in _figures(check, result.confidence).items() if value]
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
    """The most severe verdict that fails the build, so that a tolerated BLOCK on one check hides no FAIL on another."""
    return severest(["PASS", *(check.verdict for check in result.checks if check.verdict in fail_on)])
