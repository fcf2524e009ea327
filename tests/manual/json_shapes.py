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
    """An ISO time."""
    n: int
    failed: int
    p50_ms: float | None
    p95_ms: float | None
    cost_per_1000: float | None
    labels: str | None
    """Names its set of judgments. Scores on different sets cannot be compared."""
    tags: list[str]
    notes: str | None
    metrics: dict[str, float]


@dataclass
class Runs:
    runs: list[ListedRun]


@dataclass(frozen=True, kw_only=True)
class Report(Evaluation):
    manifest: Manifest
    queries: list[dict[str, Any]]
    """Each has `query_id`, `query`, a key for each metric, `returned`, `milliseconds`, `cost`, `attempts`, `error` and
    `trace`; and `model_labelled_by` if a model made the labels."""


@dataclass
class ConfigValidation:
    valid: bool
    problems: list[dict[str, str]]
    """Each has `severity`, `kind` and `message`."""
    pipelines: list[str]
    datasets: list[str]


@dataclass
class Snapshot:
    documents: int
    hash: str
    """The `corpus_hash` of a run over this corpus."""
    changes: Changes | None
    """With `--since`."""
    review: Review | None
    """With `--qrels`."""


@dataclass
class Init:
    files: list[str]
    """The paths that were written."""


@dataclass
class Import(Imported):
    """All but `traces` and `problems` count spans."""

    traces: int = field(kw_only=True)
    """How many the store now has in all."""


@dataclass
class Traces:
    total: int
    """How many match, whether or not they are listed."""
    traces: list[TraceSummary]


@dataclass
class Health:
    services: list[ServiceHealth]


@dataclass
class Sql:
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool
    """Whether `--limit` left rows out."""


@dataclass
class Backup:
    path: str
    traces: int
    runs: int


@dataclass
class Export:
    path: str
    rows: dict[str, int]
    """How many were written for each view."""
