"""The demo's steps: diagnose unlabelled traffic; then evaluate, explain, replay, suggest, and evaluate again."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opentelemetry.trace import NoOpTracerProvider

import ranktrace as rt
from ranktrace.internal import SUFFIX, lifecycle, spool_folder
from ranktrace_collector import Selection, open_store
from ranktrace_evaluation import Evaluation, Explanation, evaluate, explain
from ranktrace_evaluation.findings.diagnose import findings_of
from ranktrace_evaluation.findings.model import Findings
from ranktrace_evaluation.reports.rows import OperatorSummary
from ranktrace_experiments.demo import data, pipeline
from ranktrace_experiments.demo.data import PAGES
from ranktrace_replay import Replay, Suggestions, replay, suggest

SERVICE = "demo-wiki"
QUESTIONS = 100
SEARCHES = 100
AUDITED = 10
_TARGET = f"{pipeline.__name__}:search"
_STEPS = 6


@dataclass(frozen=True)
class Tour:
    """Its fields are the keys of `ranktrace demo --json`."""

    pages: int
    before: Evaluation
    loser: OperatorSummary
    """The operator that dropped the most relevant pages."""
    example: Explanation
    """A query on which it did."""
    offline: Replay
    live: Replay
    """Both are without that operator."""
    suggestions: Suggestions
    after: Evaluation
    """A fresh run with the first suggestion."""
    service: str
    traffic: Findings
    """Of the service's unlabelled searches that are now in the store."""


def tour(db: str | None, progress: Callable[[int, int], None]) -> Tour:
    """This configures the SDK, so it is for a process of its own."""
    progress(0, _STEPS)
    # The SDK reaches only some kinds of store, so its searches go by way of a spool.
    with tempfile.TemporaryDirectory() as scratch:
        spooled = Path(scratch, "traces")
        # The destination and the provider are always given, so that no OTEL_* variable can choose them.
        rt.configure(SERVICE, db=spooled, redact=rt.Redaction(snippets=200), tracer_provider=NoOpTracerProvider())
        return _tour(db, spooled, progress)


def _tour(db: str | None, spooled: Path, progress: Callable[[int, int], None]) -> Tour:
    labelled = data.labelled(QUESTIONS)
    before = evaluate(_TARGET, dataset=labelled, name="demo", db=db)
    loser = max(before.operators, key=lambda operator: operator.lost)
    miss = next(miss for miss in before.misses if miss.cause == "dropped" and loser.name in miss.reason)
    example = explain(before.run, miss.example, db=db)
    progress(1, _STEPS)
    offline = replay(before.run, without=loser.name, db=db)
    progress(2, _STEPS)
    # Without the merge, the reranker meets all that the lanes found. Those scores are kept, and settle every width.
    live = replay(before.run, without=loser.name, live=True, db=db)
    progress(3, _STEPS)
    # The best change rests on what the merge was inferred to be. An audit tests that, and so confirms it.
    replay(before.run, set=suggest(before.run, db=db).probable[0].set, audit=AUDITED, db=db)
    suggestions = suggest(before.run, db=db)
    progress(4, _STEPS)
    width = suggestions.suggestions[0].set["merge.k"]
    after = evaluate(_TARGET, dataset=labelled, k=width, name="demo-widened", db=db)
    progress(5, _STEPS)
    traffic = _serve_traffic(spooled, db)
    return Tour(len(PAGES), before, loser, example, offline, live, suggestions, after, SERVICE, traffic)


def _serve_traffic(spooled: Path, db: str | None) -> Findings:
    for text in data.unlabelled(SEARCHES):
        pipeline.search(text)
    rt.flush()
    # The last health report is written now, not at exit into a folder that has gone.
    lifecycle.close()
    with open_store(db) as store:
        for file in sorted(spool_folder(spooled).glob(f"*{SUFFIX}")):
            store.ingest(file.read_bytes())
        return findings_of(store, Selection(production=True, service=SERVICE))
