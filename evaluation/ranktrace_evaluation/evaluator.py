"""`evaluate`: check the input, answer each judged query, store the traces, and score them."""

from __future__ import annotations

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ranktrace import __version__
from ranktrace.internal import InputError, current_settings, name_of
from ranktrace_collector import RunQuery, uncollected
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.chunks import ChunkEvidence, by_parent, with_keys, with_passages
from ranktrace_evaluation.datasets import ColumnNames, Dataset, GradeWords, Source, aliases_from_pattern
from ranktrace_evaluation.datasets.columns import Columns
from ranktrace_evaluation.datasets.corpus import corpus_source, field_names
from ranktrace_evaluation.datasets.load import Parts, load_parts, locate
from ranktrace_evaluation.datasets.records import path_of
from ranktrace_evaluation.datasets.trec_run import read_run
from ranktrace_evaluation.fingerprint import fingerprinted
from ranktrace_evaluation.formats import counted, listing
from ranktrace_evaluation.identifiers import HASHED, every_id, stored_query_id
from ranktrace_evaluation.metrics import DEFAULT_K, DEFAULT_METRICS, Metric, parse_metrics
from ranktrace_evaluation.ray.cluster import Cluster, RaySettings, connected
from ranktrace_evaluation.ray.pool import RayPool, ShippedCode
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.reports.summary import Evaluation, RunTotals, stale_of
from ranktrace_evaluation.reports.warnings import RunWarnings
from ranktrace_evaluation.runner import provenance
from ranktrace_evaluation.runner.attempts import CallOptions, answers
from ranktrace_evaluation.runner.cases import (
    Case,
    Workload,
    approved,
    exclusions,
    score_unstored,
    trec_answers,
    workload,
)
from ranktrace_evaluation.runner.checkpoint import Checkpoint, answered
from ranktrace_evaluation.runner.pool import CallerPool, is_url, open_pool
from ranktrace_evaluation.runner.target import remember
from ranktrace_evaluation.runner.writer import RunWriter
from ranktrace_evaluation.runs import MODEL_LABELLED, REVISIONS, Execution, JudgedQuery, Manifest, Options, to_row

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
    columns: ColumnNames | None = None,
    grades: GradeWords | None = None,
    limit: int | None = None,
    trec_run: str | os.PathLike[str] | None = None,
    store: bool = True,
    metrics: Iterable[str] | None = None,
    match_on: str | Sequence[str] | None = None,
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
    ray: str | RayPool | None = None,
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
    options = Options(field_names(match_on), match_pattern, exclude_query_id, approved_only)
    execution = Execution(concurrency, timeout, retries, warmup)
    tags = tuple(dict.fromkeys([tags] if isinstance(tags, str) else tags))
    revisions = {kind: str(value) for kind, value in (revisions or {}).items()}
    sets_calls = execution != Execution() or resume or ray is not None
    _check_target(target, trec_run, store, k, sets_calls, bool(headers or fields))
    _check_numbers(execution, k, limit, cost_per_query)
    _check_words(name, tags, notes, revisions, options)
    measures = parse_metrics(metrics or DEFAULT_METRICS)
    cluster = RaySettings.checked(ray) if isinstance(ray, str) else ray

    corpus = None if corpus is None else corpus_source(corpus)
    if include_unjudged and (metrics or approved_only or not store):
        raise InputError(
            "--include-unjudged stores rankings for `ranktrace judge` to score. Leave out --metric, --approved-only "
            "and --no-store."
        )
    parts = locate(dataset, queries, qrels, corpus, split, Columns(columns, grades))
    labelled = load_parts(parts, include_unjudged=include_unjudged)
    if trec_run is None:
        parts.columns.check_found()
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

    files = _files(parts)
    by_model = provenance.model_labels(labelled, work.cases)
    manifest = Manifest(
        ranktrace=__version__,
        metrics=tuple(map(str, measures)),
        files={part: provenance.shown_path(path, Path.cwd()) for part, path in files.items()},
        limit=limit,
        corpus_hash=work.corpus_hash,
        options=options,
        execution=execution,
        seed=seed,
        model_labels=by_model,
        tags=tuple(dict.fromkeys([*tags, MODEL_LABELLED])) if by_model else tags,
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
    job = _EvaluationJob(
        name, manifest, labelled, work, measures, revisions, cost_per_query, writer, report, parts.columns
    )
    if target is None:
        assert trec_run is not None
        return _from_trec_run(job, trec_run, store=store)
    # Excluded documents leave the ranking, and others must move up in their place.
    depth = max(DEFAULT_K, *(metric.k or 0 for metric in measures))
    depth += max((len(case.judgments.ignored) for case in work.cases), default=0)
    calls = CallOptions(options, k, depth, seed, execution, headers or {}, fields or {})
    return _from_target(job, target, calls, files, resume=resume, ray=cluster)


def _check_target(target: object, trec_run: object, store: bool, k: int | None, calls: bool, http: bool) -> None:
    if (target is None) == (trec_run is None):
        raise InputError("say what to evaluate: either MODULE:CALLABLE or a URL, or --trec-run FILE.")
    if not store and trec_run is None:
        raise InputError("--no-store (store=False) is for --trec-run (trec_run=). A function's run is always stored.")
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


def _files(parts: Parts) -> dict[str, Path]:
    """Those parts of the dataset that are files."""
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
        yield f"{some} no judgments, so quality is not known. A model can add some, with `ranktrace judge`."
    if missing := manifest.missing:
        some = counted(len(missing), "judged query", "judged queries")
        yield f"left out {some} ({listing(missing, 3)}) for having no text."
    if manifest.unverified:
        remedy = "the corpus has only their chunks" if manifest.corpus_hash else "pass --corpus"
        yield f"the pinned evidence of {counted(manifest.unverified, 'judgment')} was not checked: {remedy}."
    if manifest.pending:
        yield f"scored {counted(manifest.pending, 'judgment')} still awaiting review; --approved-only leaves those out."


@dataclass(frozen=True)
class _EvaluationJob:
    """An evaluation whose input has been read and checked."""

    name: str | None
    manifest: Manifest
    """As much of it as the input tells."""
    dataset: Dataset
    work: Workload
    metrics: Sequence[Metric]
    revisions: Mapping[str, str]
    cost_per_query: float | None
    writer: RunWriter
    progress: Callable[[int, int], None]
    columns: Columns

    @property
    def cases(self) -> Sequence[Case]:
        return self.work.cases

    @cached_property
    def hashed_keys(self) -> dict[str, str]:
        """Not read before a search has run, since the application may configure its redaction then."""
        safe = current_settings().redactor.identifier
        return {stored: key for id, key in self.work.keys.items() if (stored := safe(id)) != id}

    @cached_property
    def readable(self) -> set[str]:
        """`Workload.readable`, as the store has them. It is not read before a search has run, either."""
        return set(current_settings().redactor.ids(list(self.work.readable)))


@uncollected()
def _from_trec_run(job: _EvaluationJob, path: str | os.PathLike[str], *, store: bool) -> Evaluation:
    rankings, name, cases = read_run(path, job.columns.run), job.name or Path(path).stem, job.cases
    job.columns.check_found()
    warnings = [*job.manifest.warnings, *map(provenance.scrubbed, rankings.warnings)]
    unjudged = sum(query not in job.dataset.judgments for query in rankings)
    if unjudged == len(rankings):
        theirs, ours = (listing(list(map(stored_query_id, ids)), 3) for ids in (rankings, job.dataset.judgments))
        warnings.append(f"no query of the run file ({theirs}) is among the judged ones ({ours}).")
    unjudged = max(unjudged, job.dataset.unjudged)
    if pattern := job.manifest.options.match_pattern:
        cases = [
            _keyed_by_pattern(case, rankings.ids(case.query.id), pattern) if case.query.id in rankings else case
            for case in cases
        ]
    cases = [
        _read_from_corpus(case, rankings.ids(case.query.id), job.work)
        if case.judgments.by_text and case.query.id in rankings
        else case
        for case in cases
    ]
    if not store:
        totals, query_warnings = score_unstored(rankings, cases, job.metrics)
        result = totals.result("", name, unjudged, [*query_warnings, *warnings], job.manifest.missing)
        stale = [each for case in cases if case.stale for each in stale_of(case.answered(None))]
        return _marked(replace(result, stale=tuple(stale)), job.manifest)
    target = provenance.shown_path(path, Path.cwd())
    manifest = replace(
        _with_provenance(job), source="trec_run", target=target, unjudged=unjudged, warnings=tuple(warnings)
    )

    def announced() -> Iterator[JudgedQuery]:
        for done, answer in enumerate(trec_answers(rankings, cases, name, job.writer.run)):
            job.progress(done, len(cases))
            yield answer
        job.progress(len(cases), len(cases))

    with job.writer:
        return _publish(job, name, manifest, announced())


def _marked(result: Evaluation, manifest: Manifest) -> Evaluation:
    if (made := manifest.model_labels) is None:
        return result
    return replace(result, model_labelled_by=made.model, warnings=(made.caution, *result.warnings))


def _keyed_by_pattern(case: Case, ids: list[str], pattern: str) -> Case:
    """A run file may hold millions of ids, and the pattern can be applied again to any that are stored unhashed."""
    return case.keyed(aliases_from_pattern(ids, pattern), unjudged=current_settings().redactor.ids(ids) is not ids)


def _read_from_corpus(case: Case, ids: list[str], work: Workload) -> Case:
    if ids and work.readable.isdisjoint(ids):
        raise InputError(
            "these labels are passages, and a TREC run holds only ids. Pass a --corpus that has the text of those ids."
        )
    return replace(case, judgments=with_passages(case.judgments, {}, set(ids) - work.readable))


def _from_target(
    job: _EvaluationJob,
    target: str | Callable[..., Any],
    calls: CallOptions,
    files: Mapping[str, Path],
    *,
    resume: bool,
    ray: RaySettings | RayPool | None,
) -> Evaluation:
    # Before the target is loaded, as it may change the working folder.
    manifest, folder = _with_provenance(job), Path.cwd()
    cases, writer = job.cases, job.writer
    key = writer.place, job.name, target if isinstance(target, str) else name_of(target)
    skipped = answered(key) if resume and ray else set()
    with contextlib.ExitStack() as stack:
        fingerprint = stack.enter_context(fingerprinted(folder, writer.place))
        if isinstance(ray, RaySettings):
            code = ShippedCode.of(target, folder)
            cluster = stack.enter_context(connected(ray, None if is_url(target) else code.folder, writer.place))
            ray = stack.enter_context(RayPool(cluster, code))
        pool = ray.callers_for(target, calls, cases, skipped) if ray else stack.enter_context(open_pool(target, calls))
        stack.enter_context(writer)
        profile = pool.profile
        conditions = {
            "queries": (manifest.query_hash, [case.query.id for case in cases], [c.query.metadata for c in cases]),
            "judgments": (manifest.label_hash, [case.stale for case in cases]),
            "corpus": (manifest.corpus_hash, [(case.judgments.aliases, case.judgments.ages) for case in cases]),
            "options": (profile.k, asdict(manifest.options), manifest.seed, dict(calls.fields)),
            "revisions": job.revisions,
            "working folder": folder,
            "code": profile.code_hash,
            "dependencies": (manifest.ranktrace, manifest.dependencies),
            "use of --ray": ray is not None,
        }
        checkpoint: Checkpoint[int, JudgedQuery] = stack.enter_context(
            Checkpoint("run", key, conditions, fingerprint, resume=resume, run=writer.run)
        )
        if ray and checkpoint.earlier.keys() != skipped:
            raise InputError("another process went on with this run meanwhile. Repeat the command.")
        if checkpoint.interrupted:
            writer.discard(checkpoint.interrupted)
        done = len(checkpoint.earlier)
        manifest = replace(
            manifest,
            source="http" if pool.address else "callable",
            target=_shown_target(pool, folder),
            k=profile.k,
            execution=replace(calls.execution, resumed=done),
        )

        def finished(place: int, answer: JudgedQuery) -> None:
            nonlocal done
            checkpoint.add(place, answer)
            done += 1
            job.progress(done, len(cases))

        def late_warnings() -> Iterator[str]:
            if resume and not checkpoint.earlier:
                yield "there was no interrupted run of this name and target to resume, so every query was run."
            if not profile.takes_filters and any(case.query.filters for case in cases):
                yield f"some queries have filters, which were not applied: {profile.name} takes no `filters`."
            yield from pool.warnings()
            try:
                remember(
                    writer.run, profile, pool.target, [case.query for case in cases], files, job.columns.of_queries()
                )
            except OSError as error:
                yield f"a live replay will need --callable, as it could not be noted: {error.strerror}."

        job.progress(done, len(cases))
        found = answers(cases, pool.callers, calls.execution.retries, checkpoint.earlier, finished)
        stack.callback(found.close)
        return _publish(job, job.name or profile.name, manifest, found, late_warnings(), ray.cluster if ray else None)


def _with_provenance(job: _EvaluationJob) -> Manifest:
    """With the facts that only a stored run needs."""
    return replace(
        job.manifest,
        label_hash=provenance.label_hash(job.dataset, job.cases),
        query_hash=provenance.query_hash(job.cases),
        dependencies=provenance.dependencies(),
        platform=provenance.machine(),
        git=provenance.git_state(),
    )


def _shown_target(pool: CallerPool, folder: Path) -> str:
    if pool.profile.spec is None:
        return provenance.scrubbed(pool.address or pool.profile.name)
    ref = CallableRef.parse(pool.profile.spec)
    return str(ref._replace(location=provenance.shown_path(ref.location, folder)))


class _Scores:
    """A run's queries so far, judged in one way."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics, self.totals, self.warnings = metrics, RunTotals(metrics), RunWarnings()
        self.rows: list[RunQuery] = []

    def add(self, answer: JudgedQuery) -> ScoredQuery:
        self.rows.append(to_row(answer))
        self.warnings.add(answer)
        self.totals.add(scored := ScoredQuery(answer, self._metrics))
        return scored


class _Scoring:
    """Only the whole run shows whether chunks are judged under their parents, and its traces are not kept in memory.

    So from the first chunk that names a parent, both ways are scored.
    """

    def __init__(self, job: _EvaluationJob) -> None:
        self.evidence = ChunkEvidence()
        self._automatic = not (job.manifest.options.match_on or job.manifest.options.match_pattern)
        self._by_id = _Scores(job.metrics)
        self._by_parent: _Scores | None = None
        self._corpus_of_chunks = all(
            id in case.not_in_corpus for case in job.cases for id, grade in case.judgments.grades.items() if grade > 0
        )

    def add(self, answer: JudgedQuery) -> ScoredQuery:
        if self._automatic:
            self.evidence.add(answer)
            judged = by_parent(answer)
            if self._corpus_of_chunks and not answer.judgments.by_text and (answer.not_in_corpus or answer.stale):
                # It lacks every judged id, and so cannot tell which documents are gone.
                judged = replace(judged, not_in_corpus=(), stale={})
            if self._by_parent is None and judged is not answer:
                self._by_parent = copy.deepcopy(self._by_id)
            if self._by_parent is not None and self.evidence.scoring != "by_id":
                self._by_parent.add(judged)
        return self._by_id.add(answer)

    @property
    def chosen(self) -> _Scores:
        return self._by_parent if self._by_parent and self.evidence.scoring == "by_parent" else self._by_id

    def warnings(self) -> Iterator[str]:
        if self.evidence.scoring == "by_id" and (example := self.evidence.returned):
            yield (
                f"some results are chunks of a judged document ({example[0]} of {example[1]}), but were scored by "
                "their own ids, since other results are judged by theirs. To credit the document, pass --match-on "
                "with the field that names it."
            )


def _publish(
    job: _EvaluationJob,
    name: str,
    manifest: Manifest,
    found: Iterable[JudgedQuery],
    late_warnings: Iterable[str] = (),
    cluster: Cluster | None = None,
) -> Evaluation:
    """`late_warnings` and `cluster` are read once every answer is in."""
    scoring, observed = _Scoring(job), provenance.ObservedPipeline(job.revisions)
    incomplete = has_text = False
    for answer in found:
        answer = _with_run_settings(answer, job)
        if answer.judgments.by_text and not has_text:
            has_text = _check_text(answer)
        job.writer.add_trace(answer)
        observed.add(answer, scoring.add(answer).graph)
        incomplete |= answer.index_incomplete
    revisions = observed.revisions()
    warnings, scores = [*scoring.warnings(), *manifest.warnings, *late_warnings], scoring.chosen
    warnings += [
        f"this run mixes {counted(len(values), f'{kind} revision')}: {listing(values, 3)}."
        for kind, values in revisions.items()
        if len(values) > 1
    ]
    # These may quote an error, and an error a query, so they are worked out from the run and never kept.
    result = scores.totals.result(
        job.writer.run,
        name,
        manifest.unjudged,
        [*scores.warnings, *warnings],
        manifest.missing,
        manifest.unlabelled,
        job.writer.accepted,
    )
    result = _marked(result, manifest)
    manifest = replace(
        manifest,
        chunks=scoring.evidence.scoring,
        revisions=revisions,
        pipeline=observed.pipeline(),
        tags=tuple(map(provenance.scrubbed, manifest.tags)),
        notes=manifest.notes and provenance.scrubbed(manifest.notes),
        stale=result.stale,
        index_incomplete=incomplete,
        n=result.n,
        failed=result.failed,
        scores=result.metrics,
        latency_ms=result.latency_ms,
        cost_per_1000=result.cost_per_1000,
        warnings=tuple(warnings),
    )
    if cluster is not None:
        manifest, result = _with_cluster(cluster, manifest), replace(result, workers=len(cluster.machines))
    job.writer.publish(name, asdict(manifest), scores.rows)
    return result


def _check_text(answer: JudgedQuery) -> bool:
    """Whether a result had a text. If there are results and none had, the run could only score 0."""
    ids = [id for id in answer.ids if id not in answer.judgments.ignored]
    if ids and answer.judgments.unread.issuperset(ids):
        raise InputError(
            f"these labels are passages, but the results of query {answer.id} ({listing(ids, 3)}) have no text to "
            "match. Return each with its `text`, or pass a --corpus that has the text of those ids."
        )
    return bool(ids)


def _with_cluster(cluster: Cluster, manifest: Manifest) -> Manifest:
    """The gate goes by these to tell whether two runs' latencies can be compared."""
    machines = cluster.machines.values()
    platform = {key: " or ".join(sorted({machine[key] for machine in machines})) for key in manifest.platform}
    return replace(manifest, platform=platform, execution=replace(manifest.execution, workers=len(machines)))


def _with_run_settings(answer: JudgedQuery, job: _EvaluationJob) -> JudgedQuery:
    """With what is declared for the whole run, and what the corpus says of its candidates."""
    trace = answer.trace and answer.trace._replace(run=job.writer.run)
    if trace and trace.root and job.cost_per_query:
        trace = trace._replace(root=trace.root._replace(wiring=trace.root.wiring._replace(cost=job.cost_per_query)))
    if job.work.keys:
        safe, ids = current_settings().redactor.identifier, set(every_id(trace))
        found = ((id, (job.hashed_keys if id.startswith(HASHED) else job.work.keys).get(id)) for id in ids)
        keys = {id: safe(key) for id, key in found if key is not None}
        answer = replace(answer, judgments=with_keys(answer.judgments, keys))
    if answer.judgments.unread:
        answer = replace(answer, judgments=replace(answer.judgments, unread=answer.judgments.unread - job.readable))
    return replace(answer, trace=trace, index_incomplete=answer.index_incomplete or job.manifest.index_incomplete)
