"""A change in one sentence: the evidence, the usual cause and what to try."""

from __future__ import annotations

from ranktrace_evaluation import formats
from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.findings.causes import Cause
from ranktrace_evaluation.findings.measures import CALLS, DOCUMENTS, ERRORS, LATENCY, OVERLAP, Table
from ranktrace_evaluation.findings.shifts import Shift

OTHER_QUERIES = "queries_changed"
_INDEX = "a stale or partly built index, or another model, so check its document count and embedding model"
ADVICE = {
    "calls_changed": "a flag, a route or a fallback, so check that it was meant",
    "errors_changed": "a service that is down, slow or over its quota, so read the error in a trace",
    "empty_changed": "a change of index, filter or threshold, so see what it was given in a trace",
    "length_changed": "a change in a limit, a threshold or the size of an index, so check its settings",
    "rewrite_changed": "a change in its prompt, model or code, so read its output in a trace",
    "drop_rate_changed": "a change in its condition or in the metadata that it reads, so look at what it drops",
    "scores_changed": "another model, distance metric or index, so check those and any score threshold",
    "movement_changed": "a change in its model or in the text that it is given, so check both",
    "overlap_changed": _INDEX,
    "coverage_changed": _INDEX,
    "results_changed": "a change in its index, model or settings, so compare two traces of one query",
    "lane_share_changed": "another weight or model, so check its settings",
    "latency_changed": "a larger model, a lost cache or a slow service, so open a slow trace",
}
"""Each follows "the usual cause is"."""


def check_of(cause: Cause) -> str:
    return OTHER_QUERIES if cause.other_queries else cause.shifts[0].column.measure.check


def sentence(cause: Cause, table: Table, when: str) -> str:
    """`when` opens it, as in `With version v2`."""
    first = cause.shifts[0]
    evidence = _evidence(first, table)
    if cause.settings:
        settings = [
            f"{s.name} went from {formats.shortened(s.before, 40)} to {formats.shortened(s.after, 40)}"
            for s in cause.settings[:3]
        ]
        evidence += f", and its argument {formats.joined(settings)}"
    if cause.other_queries:
        advice = "to find out, run the same queries before and after, and compare the runs"
        return f"{when}, {evidence}, but {cause.doubt}, so the cause may be the queries alone; {advice}."
    if cause.doubt:
        return f"{when}, {evidence}, but {cause.doubt}; check whether it lasts."
    if first.column.measure is ERRORS and not first.rose:
        return f"{when}, {evidence}; this usually means that an outage ended, so read the error in an earlier trace."
    if cause.rivals or first.column.operator != cause.operator:
        doubt = f", though it could be {formats.joined(cause.rivals)}" if cause.rivals else ""
        evidence += f", and {cause.operator} is the most likely to have changed{doubt}"
    if first.column.measure is OVERLAP and first.rose and not cause.settings:
        return f"{when}, {evidence}; an index was usually rebuilt or its model changed, so check that this was meant."
    if cause.settings:
        return f"{when}, {evidence}; check that this was meant."
    reworded = first.column.measure is DOCUMENTS and table.kinds[cause.operator] == "rewrite"
    return f"{when}, {evidence}; the usual cause is {ADVICE['rewrite_changed' if reworded else check_of(cause)]}."


def _evidence(shift: Shift, table: Table) -> str:
    operator, measure, lane = shift.column
    name = "the pipeline" if operator == RESULT else operator
    if measure is DOCUMENTS:
        what = "a different text" if table.kinds[operator] in {"rewrite", "route"} else "different top results"
        return f"{name} gave {what} for {len(shift.rows):,} of the {formats.queries(shift.pairs)} asked both times"
    subject = f"{name}'s {measure.noun.replace('{lane}', lane)}"
    before, after = shift.before, shift.after
    if shift.beyond:
        direction, limit = shift.beyond
        values = table.columns[shift.column]
        if measure is LATENCY or not (set(values[values == values].tolist()) <= {0, 1}):
            bound = f"{measure.written(limit)} or {'more' if direction == 'above' else 'less'}"
            shares = f"{formats.percent(after)} of searches, against {formats.percent(before)} before"
            return f"{subject} was {bound} in {shares}"
        before, after = (before, after) if direction == "above" else (1 - before, 1 - after)
    if measure is CALLS and max(before, after) <= 1:
        return f"{name} was called in {formats.percent(after)} of searches, against {formats.percent(before)} before"
    same = f" for the same {formats.queries(shift.pairs)}" if shift.pairs else ""
    verb = "rose" if after > before else "fell"
    return f"{subject} {verb} from {measure.written(before)} to {measure.written(after)}{same}"
