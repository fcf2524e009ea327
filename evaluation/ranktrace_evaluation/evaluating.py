"""Making a run: check the input, answer each judged query, store the traces, and score them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace._version import __version__
from ranktrace_evaluation import provenance
from ranktrace_evaluation.calling.crew import is_url
from ranktrace_evaluation.cases import Workload, approved, exclusions, workload
from ranktrace_evaluation.cluster.settings import Settings
from ranktrace_evaluation.datasets import Dataset, Source, aliases_from_pattern, load_dataset
from ranktrace_evaluation.datasets.folders import corpus_source
from ranktrace_evaluation.datasets.load import locate
from ranktrace_evaluation.datasets.records import path_of
from ranktrace_evaluation.identifiers import stored_query_id
from ranktrace_evaluation.making import Job, from_target, from_trec_run
from ranktrace_evaluation.manifest import REVISIONS, Execution, Manifest, Options
from ranktrace_evaluation.metrics import DEFAULT_METRICS
from ranktrace_evaluation.publishing import RunWriter
from ranktrace_evaluation.runs import listing
from ranktrace_evaluation.sentences import counted
from ranktrace_evaluation.summary import Evaluation, parse_metrics

MAX_CONCURRENCY = 256
MAX_RETRIES = 10
MAX_TIMEOUT = 86_400
MAX_NOTES = 1_000


def evaluate(
    target: str | Callable[..., Any] | None = None,
    *,
    dataset: Source | None = None,
    split: str = "test",
    queries: Source | None = None,
    qrels: Source | None = None,
    corpus: Source | None = None,
    limit: int | None = None,
    trec_run: str | os.PathLike[str] | None = None,
    store: bool = True,
    metrics: Iterable[str] | None = None,
    match_on: str | None = None,
    match_pattern: str | None = None,
    exclude_query_id: bool = False,
    approved_only: bool = False,
    include_unjudged: bool = False,
    k: int | None = None,
    concurrency: int = 1,
    timeout: float | None = None,
    retries: int = 0,
    warmup: int = 0,
    seed: int | None = None,
    resume: bool = False,
    ray: str | None = None,
    headers: Mapping[str, str] | None = None,
    fields: Mapping[str, str] | None = None,
    name: str | None = None,
    tags: Iterable[str] = (),
    notes: str | None = None,
    revisions: Mapping[str, str] | None = None,
    index_incomplete: bool = False,
    cost_per_query: float | None = None,
    db: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Evaluate a callable, `MODULE:CALLABLE`, a service's URL or a TREC run, and store the result as a run.

    A query that fails scores zero. Bad input raises `InputError` before anything is written. `progress` is called with
    the number of queries done and their total. `ray` is a Ray cluster's address, or `local`, to call the target there.
    """
    options = Options(match_on, match_pattern, exclude_query_id, approved_only)
    execution = Execution(concurrency, timeout, retries, warmup)
    tags = tuple(dict.fromkeys([tags] if isinstance(tags, str) else tags))
    revisions = {kind: str(value) for kind, value in (revisions or {}).items()}
    calls = execution != Execution() or resume or ray is not None
    _check_target(target, trec_run, store, k, calls, bool(headers or fields))
    _check_numbers(execution, k, limit, cost_per_query)
    _check_words(name, tags, notes, revisions, options)
    measures = parse_metrics(metrics or DEFAULT_METRICS)
    cluster = None if ray is None else Settings.checked(ray)

    corpus = None if corpus is None else corpus_source(corpus)
    if include_unjudged and (metrics or approved_only or not store):
        raise InputError(
            "--include-unjudged stores rankings for `ranktrace judge` to score. Leave out --metric, --approved-only "
            "and --no-store."
        )
    labelled = load_dataset(
        dataset, queries=queries, qrels=qrels, corpus=corpus, split=split, include_unjudged=include_unjudged
    )
    options = replace(options, excluded_ids=exclusions(labelled))
    labelled = approved(labelled) if approved_only else labelled
    if target is not None and not labelled.queries:
        raise InputError("a callable needs the queries' texts. Pass --queries, or --dataset.")
    if trec_run is not None and match_on and labelled.corpus_source is None:
        raise InputError("a TREC run holds only ids, so --match-on must read the field from --corpus.")
    work = workload(labelled, options, limit, temporal=any(each.family == "temporal_recall" for each in measures))
    if unlabelled := sum(not case.judgments.grades for case in work.cases):
        # Any other mean would count those queries as failures.
        measures = parse_metrics("judged@10")
    for metric in measures:
        for case in work.cases:
            metric.gains(case.judgments)  # Raises if the judgments cannot support the metric.

    files = _files(dataset, queries, qrels, corpus, split)
    manifest = Manifest(
        ranktrace=__version__,
        metrics=tuple(map(str, measures)),
        files={part: provenance.shown_path(path, Path.cwd()) for part, path in files.items()},
        limit=limit,
        corpus_hash=work.corpus_hash,
        options=options,
        execution=execution,
        seed=seed,
        tags=tags,
        notes=notes,
        missing=tuple(map(stored_query_id, labelled.missing)) if labelled.queries else (),
        unverified=work.unverified,
        pending=_pending(labelled, work),
        index_incomplete=index_incomplete,
        unjudged=labelled.unjudged,
        unlabelled=unlabelled,
    )
    manifest = replace(manifest, warnings=(*map(provenance.scrubbed, labelled.warnings), *_label_warnings(manifest)))
    report = progress or (lambda done, total: None)
    writer = RunWriter(db, overlap=target is None)
    job = Job(name, manifest, labelled, work.cases, measures, revisions, cost_per_query, writer, report)
    if target is None:
        assert trec_run is not None
        return from_trec_run(job, trec_run, store=store)
    return from_target(job, target, k, headers or {}, fields or {}, files.get("queries"), resume=resume, ray=cluster)


def _check_target(target: object, trec_run: object, store: bool, k: int | None, calls: bool, http: bool) -> None:
    if (target is None) == (trec_run is None):
        raise InputError("say what to evaluate: either MODULE:CALLABLE or a URL, or --trec-run FILE.")
    if not store and trec_run is None:
        raise InputError("--no-store is for --trec-run. A callable's traces are always stored.")
    if k is not None and trec_run is not None:
        raise InputError("--k is passed to a callable, and a TREC run has none. Cut by metric, as in --metric map@100.")
    if calls and trec_run is not None:
        raise InputError(
            "a TREC run calls nothing. Leave out --concurrency, --timeout, --retries, --warmup, --resume and --ray."
        )
    if http and not is_url(target):
        raise InputError("--header and --field are for a service. Give its URL as the target, or leave them out.")


def _check_numbers(execution: Execution, k: int | None, limit: int | None, cost: float | None) -> None:
    for option, value, least, most in (
        ("--k", k, 1, None),
        ("--limit", limit, 1, None),
        ("--concurrency", execution.concurrency, 1, MAX_CONCURRENCY),
        ("--retries", execution.retries, 0, MAX_RETRIES),
        ("--warmup", execution.warmup, 0, None),
    ):
        if value is not None and not least <= value <= (most or math.inf):
            raise InputError(f"{option} is {value}. Give {f'{least} to {most}' if most else f'{least} or more'}.")
    if execution.timeout is not None and not 0 < execution.timeout <= MAX_TIMEOUT:
        raise InputError(
            f"--timeout is {execution.timeout:g}. Give a number of seconds above 0, up to {MAX_TIMEOUT:,}."
        )
    if cost is not None and not 0 <= cost < math.inf:
        raise InputError(f"--cost-per-query is {cost:g}. Give 0 or more.")


def _check_words(
    name: str | None, tags: tuple[str, ...], notes: str | None, revisions: Mapping[str, str], options: Options
) -> None:
    for option, word in (("--name", name), *(("--tag", tag) for tag in tags)):
        if word is not None and not (word.strip() and word.isprintable()):
            raise InputError(f"{word!r} cannot name a run. Give {option} some printable text.")
    if notes is not None and len(notes) > MAX_NOTES:
        raise InputError(f"--notes has {len(notes):,} characters. Keep to {MAX_NOTES:,}.")
    for kind, value in revisions.items():
        if kind not in REVISIONS or not value:
            raise InputError(f"--revision takes KIND=VALUE, where KIND is one of {', '.join(REVISIONS)}; not {kind!r}.")
    if options.match_on and options.match_pattern:
        raise InputError("--match-on and --match-pattern both say which key is judged. Give one of them.")
    if options.match_pattern:
        aliases_from_pattern((), options.match_pattern)  # Raises if it is no pattern.


def _files(
    dataset: Source | None, queries: Source | None, qrels: Source | None, corpus: Source | None, split: str
) -> dict[str, Path]:
    """Those parts of the dataset that are files."""
    parts = locate(dataset, queries, qrels, corpus, split)
    sources = {"queries": parts.queries, "qrels": parts.qrels, "corpus": parts.corpus}
    return {
        part: path.absolute() for part, source in sources.items() if source is not None and (path := path_of(source))
    }


def _pending(dataset: Dataset, work: Workload) -> int:
    return sum(
        evidence.status == "pending" and id in case.judgments.grades
        for case in work.cases
        for id, evidence in dataset.evidence.get(case.query.id, {}).items()
    )


def _label_warnings(manifest: Manifest) -> Iterator[str]:
    if manifest.unlabelled:
        some = counted(manifest.unlabelled, "query has", "queries have")
        yield f"{some} no judgments, so quality is not known. `ranktrace judge` has a model label them."
    if missing := manifest.missing:
        some = counted(len(missing), "judged query", "judged queries")
        yield f"left out {some} ({listing(missing, 3)}) for having no text."
    if manifest.unverified:
        remedy = "the corpus has only their chunks" if manifest.corpus_hash else "pass --corpus"
        yield f"the pinned evidence of {counted(manifest.unverified, 'judgment')} was not checked: {remedy}."
    if manifest.pending:
        yield f"scored {counted(manifest.pending, 'judgment')} still awaiting review; --approved-only leaves those out."
