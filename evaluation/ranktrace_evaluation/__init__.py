"""Labelled runs, metrics and diagnosis."""

import importlib
from typing import TYPE_CHECKING

from ranktrace.internal import InputError, on_this_loop

__all__ = [
    "Comparison",
    "Evaluation",
    "Explanation",
    "Finding",
    "Findings",
    "InputError",
    "QuerySample",
    "Report",
    "Snapshot",
    "compare",
    "diagnose",
    "evaluate",
    "explain",
    "export_queries",
    "list_runs",
    "on_this_loop",
    "report",
    "save_baseline",
    "score",
    "snapshot",
]

_MODULES = {
    "diagnosis.explain": ("Explanation", "explain"),
    "evaluator": ("evaluate",),
    "diagnoser": ("diagnose",),
    "findings.model": ("Finding", "Findings"),
    "gate.baseline": ("save_baseline",),
    "gate.comparison": ("compare",),
    "gate.results": ("Comparison",),
    "query_sample": ("QuerySample", "export_queries"),
    "reports.summary": ("Evaluation", "score"),
    "reports.tables": ("Report", "list_runs", "report"),
    "snapshots": ("Snapshot", "snapshot"),
}
"""Each is imported on first use, so that importing one small module of this package does not load them all."""

if TYPE_CHECKING:
    from ranktrace_evaluation.diagnoser import diagnose
    from ranktrace_evaluation.diagnosis.explain import Explanation, explain
    from ranktrace_evaluation.evaluator import evaluate
    from ranktrace_evaluation.findings.model import Finding, Findings
    from ranktrace_evaluation.gate.baseline import save_baseline
    from ranktrace_evaluation.gate.comparison import compare
    from ranktrace_evaluation.gate.results import Comparison
    from ranktrace_evaluation.query_sample import QuerySample, export_queries
    from ranktrace_evaluation.reports.summary import Evaluation, score
    from ranktrace_evaluation.reports.tables import Report, list_runs, report
    from ranktrace_evaluation.snapshots import Snapshot, snapshot
else:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
