"""What a run was made from, and under which conditions: all that is needed to tell whether two runs are comparable.

The store keeps a manifest as JSON; `read_manifest(run.manifest)` gives this view of it. Ids in it are as the store has
them. It holds no query text, header value or URL credential, and no absolute path.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ranktrace._errors import InputError

REVISIONS = ("version", "corpus", "index", "model")


@dataclass(frozen=True)
class Stage:
    """One operator of the pipeline graph, or the pipeline itself, over all the queries that succeeded."""

    name: str
    """`name#2` for an operator's second call. An untraced step is named for its place."""
    kind: str
    """An operator's kind, `untraced` or `pipeline`."""
    inputs: tuple[str, ...] = ()
    """The stages whose lists it received in any query. For the pipeline, those that gave its result."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that had one value throughout."""
    varying: tuple[str, ...] = ()
    """The names of its other arguments: those that changed with the query, or whose value was not recorded."""
    rule: Mapping[str, Any] | None = None
    cost: float = 0.0
    cost_per_candidate: float = 0.0


@dataclass(frozen=True)
class Options:
    """Choices that change what a score means. Runs that differ in these are not comparable."""

    match_on: str | None = None
    match_pattern: str | None = None
    """Candidates are judged under this field of the corpus, or under this pattern's first group, not their own id."""
    exclude_query_id: bool = False
    approved_only: bool = False
    """Judgments that await review were left out."""
    excluded_ids: str | None = None
    """How many ids the dataset's queries exclude, and a hash of them. None if they exclude none."""


@dataclass(frozen=True)
class Execution:
    """Choices that change latency and failures, but not what a score means."""

    concurrency: int = 1
    timeout: float | None = None
    """In seconds."""
    retries: int = 0
    warmup: int = 0
    resumed: int = 0
    """Queries that were answered by an earlier, interrupted process."""
    workers: int = 0
    """On Ray, how many answered. The manifest's `platform` is then theirs."""


@dataclass(frozen=True)
class Git:
    commit: str | None = None
    """None before the first commit."""
    branch: str | None = None
    dirty: bool = False
    """Whether a tracked file differs from the commit."""


@dataclass(frozen=True)
class Stale:
    """A judgment that is about content which the corpus no longer has."""

    query_id: str
    doc_id: str
    change: Literal["deleted", "edited"]


@dataclass(frozen=True)
class ModelLabels:
    """How a language model made the labels of a run, which is otherwise a copy of another."""

    model: str
    copy_of: str
    pooled: tuple[str, ...]
    """The runs whose top results it judged."""
    depth: int
    only_unjudged: bool
    """People's judgments stand, and the model's fill the gaps. Otherwise only the model's are scored."""
    prompt_hash: str
    caution: str
    """The sentence that goes with every score, with how far the model agreed with people."""


@dataclass(frozen=True)
class Manifest:
    ranktrace: str = ""
    source: Literal["callable", "http", "trec_run"] = "callable"
    target: str = ""
    """The callable; the service's URL without credentials or query string; or the run file."""
    k: int | None = None
    """What the target was given as `k`. It belongs to the pipeline, so it may differ between comparable runs."""
    metrics: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """`queries`, `qrels` and `corpus`, where they are files: below the working folder, or else the bare name."""
    limit: int | None = None

    label_hash: str | None = None
    """Of the judgments of the run's queries and of `missing`, whatever their order or file format."""
    query_hash: str | None = None
    """Of the ids, texts, filters and time anchors of the run's queries. None if they have no text, as in a TREC run."""
    corpus_hash: str | None = None
    """Of every document's id and content, in any order. None if no corpus was given."""
    options: Options = Options()
    model_labels: ModelLabels | None = None
    unlabelled: int = 0
    """Queries that were run with no judgments, for a model to label. They are counted in `n`."""

    revisions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each of `REVISIONS` that a flag or a trace declared, its values. More than one means a mixed run."""
    pipeline: tuple[Stage, ...] = ()
    """In the order they finish, so the pipeline itself is last."""
    execution: Execution = Execution()
    dependencies: Mapping[str, str] = field(default_factory=dict)
    """The version of each installed distribution."""
    platform: Mapping[str, str] = field(default_factory=dict)
    """`python`, `system`, `machine` and `cpus`."""
    git: Git | None = None
    seed: int | None = None
    tags: tuple[str, ...] = ()
    notes: str | None = None

    missing: tuple[str, ...] = ()
    """Judged queries that were not run, for having no text in the queries file. They are not counted in `n`."""
    stale: tuple[Stale, ...] = ()
    unverified: int = 0
    """Judgments that pin their evidence, which could not be checked because no corpus was given."""
    pending: int = 0
    """Judgments that await review, and were scored."""
    index_incomplete: bool = False
    """A flag, a trace or a service's reply said that the index lacks part of the corpus."""

    n: int = 0
    failed: int = 0
    unjudged: int = 0
    scores: Mapping[str, float] = field(default_factory=dict)
    latency_ms: Mapping[str, float] = field(default_factory=dict)
    cost_per_1000: float | None = None
    """An estimate from declared prices. None if there are none."""
    warnings: tuple[str, ...] = ()
    """Only those that the run's queries do not tell. `summarize` gives them all."""


def read_manifest(stored: Mapping[str, Any]) -> Manifest:
    """Absent keys take their defaults, and unknown ones are passed over."""
    from pydantic import ValidationError

    try:
        manifest: Manifest = _adapter().validate_python(dict(stored))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"a run's manifest is damaged at `{where}`: {first['msg']}. Evaluate it again.") from None
    return manifest


def model_caution(stored: Mapping[str, Any]) -> tuple[str, ...]:
    """What must be said beside the scores of a run with this manifest: nothing, unless it is model-labelled."""
    return (stored["model_labels"]["caution"],) if stored.get("model_labels") else ()


@functools.cache
def _adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Manifest)
