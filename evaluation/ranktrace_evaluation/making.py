"""From checked input to a published run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace._spec import name_of
from ranktrace_evaluation import provenance
from ranktrace_evaluation.calling.answering import Terms
from ranktrace_evaluation.calling.crew import Crew, is_url, open_crew
from ranktrace_evaluation.calling.dispatch import answers
from ranktrace_evaluation.calling.journal import Journal, answered
from ranktrace_evaluation.calling.portable import Portable
from ranktrace_evaluation.calling.team import Calls, Team, engaged
from ranktrace_evaluation.cases import Case
from ranktrace_evaluation.cautions import Cautions
from ranktrace_evaluation.cluster.connecting import connected
from ranktrace_evaluation.cluster.mapping import Cluster
from ranktrace_evaluation.cluster.settings import Settings
from ranktrace_evaluation.datasets import Dataset, aliases_from_pattern, read_trec_run
from ranktrace_evaluation.explanation import DEFAULT_K
from ranktrace_evaluation.fingerprint import fingerprinted
from ranktrace_evaluation.identifiers import stored_query_id
from ranktrace_evaluation.manifest import Manifest
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.publishing import RunWriter
from ranktrace_evaluation.runs import JudgedQuery, listing
from ranktrace_evaluation.sentences import counted
from ranktrace_evaluation.summary import Evaluation, Tally, stale_of
from ranktrace_evaluation.targets import remember
from ranktrace_evaluation.trec_runs import score_unstored, trec_answers


@dataclass(frozen=True)
class Job:
    name: str | None
    manifest: Manifest
    """As much of it as the input tells."""
    dataset: Dataset
    cases: Sequence[Case]
    metrics: Sequence[Metric]
    revisions: Mapping[str, str]
    cost_per_query: float | None
    writer: RunWriter
    progress: Callable[[int, int], None]


def from_trec_run(job: Job, path: str | os.PathLike[str], *, store: bool) -> Evaluation:
    rankings, name, cases = read_trec_run(path), job.name or Path(path).stem, job.cases
    options, warnings = job.manifest.options, [*job.manifest.warnings, *map(provenance.scrubbed, rankings.warnings)]
    unjudged = sum(query not in job.dataset.judgments for query in rankings)
    if unjudged == len(rankings):
        theirs, ours = (listing(list(map(stored_query_id, ids)), 3) for ids in (rankings, job.dataset.judgments))
        warnings.append(f"no query of the run file ({theirs}) is among the judged ones ({ours}).")
    unjudged = max(unjudged, job.dataset.unjudged)
    if pattern := options.match_pattern:
        cases = [
            case.keyed(aliases_from_pattern(rankings[case.query.id].ids, pattern), options)
            if case.query.id in rankings
            else case
            for case in cases
        ]
    if not store:
        result = score_unstored(rankings, cases, job.metrics, name, unjudged, warnings)
        stale = [each for case in cases if case.stale for each in stale_of(case.answered(None))]
        return replace(result, missing=job.manifest.missing, stale=tuple(stale))
    target = provenance.shown_path(path, Path.cwd())
    manifest = replace(_placed(job), source="trec_run", target=target, unjudged=unjudged, warnings=tuple(warnings))

    def announced() -> Iterator[JudgedQuery]:
        for done, answer in enumerate(trec_answers(rankings, cases, name, job.writer.run)):
            job.progress(done, len(cases))
            yield answer
        job.progress(len(cases), len(cases))

    with job.writer:
        return _publish(job, name, manifest, announced())


def from_target(
    job: Job,
    target: str | Callable[..., Any],
    k: int | None,
    headers: Mapping[str, str],
    fields: Mapping[str, str],
    queries_file: Path | None,
    *,
    resume: bool,
    ray: Settings | None,
) -> Evaluation:
    # Before the target is loaded, as it may change the working folder.
    manifest, folder = _placed(job), Path.cwd()
    execution, cases, writer = manifest.execution, job.cases, job.writer
    # Excluded documents leave the ranking, and others must move up in their place.
    depth = max(DEFAULT_K, *(metric.k or 0 for metric in job.metrics))
    depth += max((len(case.judgments.ignored) for case in cases), default=0)
    terms = Terms(manifest.options, k, depth, manifest.seed, execution.warmup)
    key = writer.place, job.name, target if isinstance(target, str) else name_of(target)
    team = engaged.get()
    skipped = answered(key) if resume and (ray or team) else set()
    with contextlib.ExitStack() as stack:
        fingerprint = stack.enter_context(fingerprinted(folder, writer.place))
        if ray is not None:
            code = Portable.of(target, folder)
            cluster = stack.enter_context(connected(ray, None if is_url(target) else code.folder, writer.place))
            team = stack.enter_context(Team(cluster, code))
        if team is None:
            crew = stack.enter_context(open_crew(target, terms, execution, headers, fields))
        else:
            crew = team.crew(target, Calls(terms, execution, headers, fields), cases, skipped)
        stack.enter_context(writer)
        profile = crew.profile
        name = job.name or profile.name
        conditions = {
            "queries": (manifest.query_hash, [case.query.id for case in cases], [c.query.metadata for c in cases]),
            "judgments": (manifest.label_hash, [case.stale for case in cases]),
            "corpus": (manifest.corpus_hash, [(case.judgments.aliases, case.judgments.ages) for case in cases]),
            "options": (profile.k, dataclasses.asdict(manifest.options), manifest.seed, dict(fields)),
            "revisions": job.revisions,
            "working folder": folder,
            "code": profile.code_hash,
            "dependencies": (manifest.ranktrace, manifest.dependencies),
            "use of --ray": team is not None,
        }
        with contextlib.closing(Journal(key, conditions, fingerprint)) as journal:
            journal.open(writer.run, resume=resume)
            if team and journal.earlier.keys() != skipped:
                raise InputError("another process went on with this run meanwhile. Repeat the command.")
            if journal.interrupted:
                writer.discard(journal.interrupted)
            done = len(journal.earlier)
            manifest = replace(
                manifest,
                source="http" if crew.address else "callable",
                target=_shown_target(crew, folder),
                k=profile.k,
                execution=replace(execution, resumed=done),
            )

            def finished(place: int, answer: JudgedQuery) -> None:
                nonlocal done
                journal.add(place, answer)
                done += 1
                job.progress(done, len(cases))

            def closing_remarks() -> Iterator[str]:
                if resume and not journal.earlier:
                    yield "there was no interrupted run of this name and target to resume, so every query was run."
                if not profile.takes_filters and any(case.query.filters for case in cases):
                    yield f"some queries have filters, which were not applied: {profile.name} takes no `filters`."
                yield from crew.warnings()
                try:
                    remember(writer.run, profile, crew.target, [case.query for case in cases], queries_file)
                except OSError as error:
                    yield f"a live replay will need --callable, as it could not be noted: {error.strerror}."

            job.progress(done, len(cases))
            with contextlib.closing(
                answers(cases, crew.callers, execution.retries, journal.earlier, finished)
            ) as found:
                result = _publish(job, name, manifest, found, closing_remarks(), team.cluster if team else None)
            journal.remove()
            return result


def _placed(job: Job) -> Manifest:
    """With the facts that only a stored run needs."""
    return replace(
        job.manifest,
        label_hash=provenance.label_hash(job.dataset, job.cases),
        query_hash=provenance.query_hash(job.cases),
        dependencies=provenance.dependencies(),
        platform=provenance.machine(),
        git=provenance.git_state(),
    )


def _shown_target(crew: Crew, folder: Path) -> str:
    if crew.profile.spec is None:
        return provenance.scrubbed(crew.address or crew.profile.name)
    location, _, attributes = crew.profile.spec.rpartition(":")
    return f"{provenance.shown_path(location, folder)}:{attributes}"


def _publish(
    job: Job,
    name: str,
    manifest: Manifest,
    found: Iterable[JudgedQuery],
    remarks: Iterable[str] = (),
    cluster: Cluster | None = None,
) -> Evaluation:
    """`remarks` and `cluster` are read once every answer is in."""
    tally, cautions, observed = Tally(job.metrics), Cautions(), provenance.Observed(job.revisions)
    incomplete = False
    for answer in found:
        answer = _stamped(answer, job)
        job.writer.add(answer)
        observed.add(answer, tally.add(answer))
        cautions.add(answer)
        incomplete |= answer.index_incomplete
    revisions = observed.revisions()
    warnings = [*manifest.warnings, *remarks]
    warnings += [
        f"this run mixes {counted(len(values), f'{kind} revision')}: {listing(values, 3)}."
        for kind, values in revisions.items()
        if len(values) > 1
    ]
    # A caution may quote an error, and an error a query, so cautions are worked out from the run and never kept.
    result = tally.result(
        job.writer.run, name, manifest.unjudged, [*cautions, *warnings], manifest.missing, manifest.unlabelled
    )
    manifest = replace(
        manifest,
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
        manifest, result = _timed_on(cluster, manifest), replace(result, workers=len(cluster.machines))
    job.writer.publish(name, asdict(manifest))
    return result


def _timed_on(cluster: Cluster, manifest: Manifest) -> Manifest:
    """The gate goes by these to tell whether two runs' latencies can be compared."""
    machines = cluster.machines.values()
    platform = {key: " or ".join(sorted({machine[key] for machine in machines})) for key in manifest.platform}
    return replace(manifest, platform=platform, execution=replace(manifest.execution, workers=len(machines)))


def _stamped(answer: JudgedQuery, job: Job) -> JudgedQuery:
    """With what is declared for the whole run."""
    trace = answer.trace and answer.trace._replace(run=job.writer.run)
    if trace and trace.root and job.cost_per_query:
        trace = trace._replace(root=trace.root._replace(wiring=trace.root.wiring._replace(cost=job.cost_per_query)))
    return replace(answer, trace=trace, index_incomplete=answer.index_incomplete or job.manifest.index_incomplete)
