"""The JSON of the commands that print no result class. A test holds their keys to what the commands print."""

from dataclasses import dataclass, field
from typing import Any

from ranktrace_collector.otlp_files import Imported
from ranktrace_collector.store.interface import ServiceHealth, TraceSummary
from ranktrace_evaluation import Evaluation
from ranktrace_evaluation.runs import Manifest
from ranktrace_evaluation.snapshots import Changes, Review


@dataclass
class ListedRun:
    run: str
    name: str
    created: str
    """When it was stored, as an ISO time."""
    n: int
    failed: int
    p50_ms: float | None
    """The median time of a search. None if none was timed."""
    p95_ms: float | None
    """The 95th percentile of that time."""
    cost_per_1000: float | None
    labels: str | None
    """A name for its set of judgments. Scores on different sets cannot be compared."""
    tags: list[str]
    notes: str | None
    metrics: dict[str, float]


@dataclass
class Runs:
    runs: list[ListedRun]
    """Newest first, or in the order in which you named them."""


@dataclass(frozen=True, kw_only=True)
class Report(Evaluation):
    manifest: Manifest
    """How the run was made."""
    queries: list[dict[str, Any]]
    """Each has `query_id`, `query`, a key for each metric, `returned`, `milliseconds`, `cost`, `attempts`, `error` and
    `trace`; and `model_labelled_by` if a model made the labels."""


@dataclass
class ConfigValidation:
    valid: bool
    """Whether the sweep can be run."""
    problems: list[dict[str, str]]
    """Each has `severity`, `kind` and `message`."""
    pipelines: list[str]
    """The labels of the pipelines that it would run."""
    datasets: list[str]
    """The names of the datasets that it would run them on."""


@dataclass
class Snapshot:
    documents: int
    """How many documents the corpus has."""
    hash: str
    """The `corpus_hash` of a run over this corpus."""
    changes: Changes | None
    """What changed since the snapshot that `--since` names. None without that option."""
    review: Review | None
    """How the judgments of `--qrels` stand against the corpus. None without that option."""


@dataclass
class Init:
    files: list[str]
    """The paths that were written."""


@dataclass
class Import(Imported):
    traces: int = field(kw_only=True)
    """How many traces the store now has in all."""


@dataclass
class Traces:
    total: int
    """How many match, whether or not they are listed."""
    traces: list[TraceSummary]
    """The newest of them, up to `--limit`."""


@dataclass
class Health:
    services: list[ServiceHealth]
    """One for each service that has sent a trace or a report."""


@dataclass
class Sql:
    columns: list[str]
    """The columns' names."""
    rows: list[list[Any]]
    """Each row's values, in the order of `columns`."""
    truncated: bool
    """Whether `--limit` left rows out."""


@dataclass
class Backup:
    path: str
    """Where the copy is."""
    traces: int
    """How many traces were copied."""
    runs: int
    """How many runs were copied."""


@dataclass
class Export:
    path: str
    """The folder that was written."""
    rows: dict[str, int]
    """How many rows were written for each view."""
