"""Labelled runs, metrics and diagnosis."""

from ranktrace.internal import InputError
from ranktrace_evaluation.diagnosis.explain import Explanation, explain
from ranktrace_evaluation.evaluator import evaluate
from ranktrace_evaluation.gate.baseline import save_baseline
from ranktrace_evaluation.gate.comparison import compare
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.reports.summary import Evaluation, score
from ranktrace_evaluation.reports.tables import Report, list_runs, report
from ranktrace_evaluation.snapshots import Snapshot, snapshot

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
