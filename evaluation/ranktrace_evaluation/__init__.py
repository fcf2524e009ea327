"""Labelled runs, metrics and diagnosis."""

from ranktrace._errors import InputError
from ranktrace_evaluation.evaluating import evaluate
from ranktrace_evaluation.explanation import Explanation, explain
from ranktrace_evaluation.gate import Comparison, compare, save_baseline
from ranktrace_evaluation.reporting import Report, list_runs, report
from ranktrace_evaluation.snapshots import Snapshot, snapshot
from ranktrace_evaluation.summary import Evaluation, score

__all__ = [
    "Comparison",
    "Evaluation",
    "Explanation",
    "InputError",
    "Report",
    "Snapshot",
    "compare",
    "evaluate",
    "explain",
    "list_runs",
    "report",
    "save_baseline",
    "score",
    "snapshot",
]
