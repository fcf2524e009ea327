"""Whether two runs can be compared at all."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from ranktrace.internal import Call
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.gate.policy import CheckScope, Policy, as_text
from ranktrace_evaluation.gate.results import PipelineChange, percent, some_queries
from ranktrace_evaluation.runs import REVISIONS, JudgedQuery, Manifest, ManifestOperator, Options, Run, listing

TIE = 1e-9
"""Values closer than this differ only by rounding."""


@dataclass(frozen=True)
class QueryPair:
    before: JudgedQuery
    after: JudgedQuery

    @property
    def id(self) -> str:
        return self.before.id

    @cached_property
    def same_ids(self) -> bool:
        """Whether a document has one id in both runs. It has not if they were hashed differently."""
        return self.before.judgments.grades.keys() == self.after.judgments.grades.keys()


def shared(baseline: Run, candidate: Run) -> list[QueryPair]:
    answers = {query.id: query for query in candidate.queries}
    return [QueryPair(query, answers[query.id]) for query in baseline.queries if query.id in answers]


def call_of(query: JudgedQuery, operator: str | None) -> Call | None:
    """The call of an operator, or with no name, of the pipeline."""
    if query.trace is None or operator is None:
        return query.trace.root if query.trace else None
    return next((call for call in query.trace.calls if call.name == operator), None)


def tags(metadata: Mapping[str, Any], key: str) -> list[str]:
    """A query's values for a key. A list puts it in several slices."""
    value = metadata.get(key)
    return [as_text(item) for item in (value if isinstance(value, list) else [value]) if item is not None]


def in_slice(query: JudgedQuery, scope: CheckScope) -> bool:
    return all(not set(values).isdisjoint(tags(query.metadata, key)) for key, values in scope.slice)


@dataclass(frozen=True)
class Side:
    role: str
    run: Run
    manifest: Manifest


@dataclass(frozen=True)
class Objection:
    text: str
    blocks: bool = True
    """Otherwise it is a warning."""


def objections(old: Side, new: Side, pairs: Sequence[QueryPair], policy: Policy) -> Iterator[Objection]:
    if old.run.id == new.run.id:
        same = f"both sides are one run, {old.run.id}, so no change was tested. A name means its newest run."
        yield Objection(same, blocks=False)
    yield from _query_sets(old, new, pairs, policy)
    for side in (new, old):
        yield from _failures(side, pairs, policy.max_failure_rate)
    yield from _labellers(old, new)
    yield from _labels(old, new, pairs)
    for side in (new, old):
        yield from _evidence(side, pairs)
    yield from _revisions(old.manifest, new.manifest, policy)


def timing_difference(old: Manifest, new: Manifest) -> str | None:
    """Why one run's latency says nothing of the other's, if their manifests show it."""
    before, after = (
        {"concurrency": m.execution.concurrency, **{key: m.platform.get(key) for key in ("system", "machine", "cpus")}}
        | {"Ray workers": m.execution.workers}
        for m in (old, new)
    )
    differences = [f"{key} {before[key]} and {after[key]}" for key in before if before[key] != after[key]]
    return f"the runs were timed under different conditions ({'; '.join(differences)})" if differences else None


def _query_sets(old: Side, new: Side, pairs: Sequence[QueryPair], policy: Policy) -> Iterator[Objection]:
    common = {pair.id for pair in pairs}
    if not pairs:
        was, now = (listing([query.id for query in side.run.queries], 3) for side in (old, new))
        yield Objection(f"The runs have no query in common. The baseline has {was}; the candidate has {now}.")
        return
    for side, other in ((new, old), (old, new)):
        if not (lacking := [query.id for query in other.run.queries if query.id not in common]):
            continue
        theirs = counted(len(other.run.queries), "query", "queries")
        lacks = f"{side.role} lacks {len(lacking):,} of the {other.role}'s {theirs} ({listing(lacking, 3)})"
        if side.manifest.limit == len(side.run.queries):
            lacks += f", as it was made with --limit {side.manifest.limit}"
        if "queries" in policy.expect_changed:
            yield Objection(f"the {lacks}; only the {len(pairs):,} in both are compared.", blocks=False)
        else:
            option = f"put `expect_changed: [queries]` in the policy to compare the {len(pairs):,} in both"
            yield Objection(f"The {lacks}. Evaluate both on the same queries, or {option}.")
    if len(pairs) == old.manifest.limit == new.manifest.limit:
        first = f"both runs were made with --limit {len(pairs)}. A file's first queries may not be like the rest."
        yield Objection(first, blocks=False)
    if unrun := sorted(set(old.manifest.missing) & set(new.manifest.missing)):
        untested = f"{some_queries(unrun)} had judgments but no text, and neither run has them."
        if "queries" in policy.expect_changed:
            yield Objection(untested, blocks=False)
        else:
            option = "put `expect_changed: [queries]` in the policy to compare the rest"
            yield Objection(f"{untested} Add their texts, remove their judgments, or {option}.")


def _failures(side: Side, pairs: Sequence[QueryPair], rate: float) -> Iterator[Objection]:
    queries = [pair.before if side.role == "baseline" else pair.after for pair in pairs]
    if not (errors := {query.id: query.error for query in queries if query.error is not None}):
        return
    error, times = Counter(errors.values()).most_common(1)[0]
    cause = f"{'The cause' if times == len(errors) else f'The commonest cause ({times:,})'}: {error}"
    failed = f"{side.role} failed on {len(errors):,} of {counted(len(queries), 'query', 'queries')}"
    failed += f" ({listing(list(errors), 3)})"
    if len(errors) / len(queries) > rate:
        yield Objection(f"The {failed}, and the policy allows {percent(rate) if rate else 'none'}. {cause}")
    else:
        effect = "are left out" if side.role == "baseline" else "score zero"
        yield Objection(f"the {failed}, which {effect}. {cause}", blocks=False)


def _labellers(old: Side, new: Side) -> Iterator[Objection]:
    for side in (new, old):
        if unlabelled := side.manifest.unlabelled:
            yield Objection(
                f"The {side.role} has no judgments for {counted(unlabelled, 'query', 'queries')}. Label both runs with "
                "`ranktrace judge` and compare its copies, or evaluate without --include-unjudged."
            )
    was, now = old.manifest.model_labels, new.manifest.model_labels
    together = "Give both original runs to one `ranktrace judge`, and compare its copies."
    if was and now and (was.model, was.only_unjudged) != (now.model, now.only_unjudged):
        yield Objection(f"The runs were model-labelled in different ways. {together}")
    elif was and now:
        yield from (Objection(text, blocks=False) for text in dict.fromkeys([now.caution, was.caution]))
    elif was or now:
        one, other = (old, new) if was else (new, old)
        yield Objection(f"The {one.role} is model-labelled, and the {other.role} is not. {together}")


def _labels(old: Side, new: Side, pairs: Sequence[QueryPair]) -> Iterator[Objection]:
    was, now = old.manifest, new.manifest
    relabelled = [pair for pair in pairs if pair.before.judgments.grades != pair.after.judgments.grades]
    # The hash is of raw ids, so it sees through redaction; but it is of a whole run, so it cannot speak for a part.
    if relabelled and was.label_hash is not None and was.label_hash == now.label_hash:
        yield Objection(
            f"the runs hash document ids differently, so on {some_queries([pair.id for pair in relabelled])} no "
            "document can be followed from one to the other. The scores are not affected.",
            blocks=False,
        )
    elif relabelled and was.model_labels and now.model_labels:
        yield Objection(
            f"The runs have different model-made labels for {some_queries([pair.id for pair in relabelled])}. "
            "Give both original runs to one `ranktrace judge`, and compare its copies."
        )
    elif relabelled and not (was.model_labels or now.model_labels):
        hashed = any(id.startswith("hash:") for q in (relabelled[0].before, relabelled[0].after) for id in q.relevant)
        yield Objection(
            f"The runs have different judgments for {some_queries([pair.id for pair in relabelled])}"
            f"{', or hash ids with different keys' if hashed else ''}. "
            "Evaluate the baseline again with the candidate's judgments."
        )
    for option in fields(Options):
        if (before := getattr(was.options, option.name)) != (after := getattr(now.options, option.name)):
            yield Objection(
                f"The runs were scored differently: {option.name} is {before} in the baseline and {after} in the "
                "candidate. Evaluate both with the same options."
            )
    reworded = [pair.id for pair in pairs if _reworded(pair)]
    same_ids = len(pairs) == len(old.run.queries) == len(new.run.queries)
    if was.query_hash and now.query_hash and was.query_hash != now.query_hash and (reworded or same_ids):
        what = f"texts for {some_queries(reworded)}" if reworded else "texts, filters or time anchors"
        yield Objection(f"The runs' queries have different {what}. Evaluate both with the same queries file.")


def _reworded(pair: QueryPair) -> bool:
    texts = {trace.query for trace in (pair.before.trace, pair.after.trace) if trace and trace.query_intact}
    return len(texts - {None}) > 1


def _evidence(side: Side, pairs: Sequence[QueryPair]) -> Iterator[Objection]:
    manifest, common = side.manifest, {pair.id for pair in pairs}
    if stale := [each for each in manifest.stale if each.query_id in common]:
        documents = listing([f"{each.doc_id} was {each.change}" for each in stale], 3)
        yield Objection(
            f"The {side.role} has {counted(len(stale), 'stale judgment')}: since they were judged, {documents}. "
            "This is not a ranking regression. Judge them again, or restore the documents."
        )
    if manifest.index_incomplete:
        yield Objection(f"The {side.role}'s index was declared incomplete. Evaluate it again when indexing is done.")
    if manifest.unverified:
        pins = f"{counted(manifest.unverified, 'pinned judgment')} of the {side.role} may be stale"
        yield Objection(f"{pins}: it was evaluated without --corpus, so they were not checked.", blocks=False)
    if manifest.pending and side.role == "candidate":
        yield Objection(f"the scores rest on {counted(manifest.pending, 'judgment')} awaiting review.", blocks=False)
    for name, values in manifest.revisions.items():
        if len(values) > 1 and name == "version":
            mixed = f"The {side.role} was answered by several versions of the pipeline: {listing(values, 3)}."
            yield Objection(f"{mixed} Evaluate it again on one.")
        elif len(values) > 1:
            yield Objection(f"the {side.role} mixes several {name} revisions: {listing(values, 3)}.", blocks=False)


def _revisions(old: Manifest, new: Manifest, policy: Policy) -> Iterator[Objection]:
    for name in ("corpus", "index", "model"):
        if name in policy.expect_changed:
            continue
        remedy = f"If that is the change under test, put `expect_changed: [{name}]` in the policy."
        before, after = (sorted(manifest.revisions.get(name, ())) for manifest in (old, new))
        if before != after:
            was, now = (listing(values, 3) or "not declared" for values in (before, after))
            yield Objection(f"The {name} is {was} in the baseline and {now} in the candidate. {remedy}")
        elif name == "corpus" and old.corpus_hash != new.corpus_hash:
            if old.corpus_hash and new.corpus_hash:
                yield Objection(f"The runs' corpora have different contents. {remedy}")
            else:
                yield Objection("only one run was given a corpus, so a change to it would not show.", blocks=False)


OPERATOR = "operator "
"""How a change begins that adds or removes one."""
_PIPELINE = "pipeline"
_DEPENDENCIES_SHOWN = 8


def changes(old: Manifest, new: Manifest) -> Iterator[PipelineChange]:
    was, now = ({_name(stage): stage for stage in manifest.pipeline} for manifest in (old, new))
    for name in now | was:
        if name in was and name in now:
            yield from _differences(_settings(name, was[name]), _settings(name, now[name]))
        elif name != _PIPELINE:
            yield PipelineChange(f"{OPERATOR}{name}", _described(was.get(name)), _described(now.get(name)))
    yield from _differences(_circumstances(old), _circumstances(new))
    if old.source == new.source == "callable":
        # A package that only one run has is more often a difference between machines than one between pipelines.
        names = sorted(old.dependencies.keys() & new.dependencies.keys())
        moved = list(_differences(*({f"package {n}": m.dependencies[n] for n in names} for m in (old, new))))
        yield from moved[:_DEPENDENCIES_SHOWN]
        if len(moved) > _DEPENDENCIES_SHOWN:
            yield PipelineChange(f"{len(moved) - _DEPENDENCIES_SHOWN} more packages", "one version", "another")


def _name(stage: ManifestOperator) -> str:
    return _PIPELINE if stage.kind == _PIPELINE else stage.name


def _differences(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Iterator[PipelineChange]:
    return (PipelineChange(key, old.get(key), new.get(key)) for key in {**new, **old} if old.get(key) != new.get(key))


def _described(stage: ManifestOperator | None) -> str | None:
    if stage is None:
        return None
    return stage.kind + (f" of {', '.join(stage.inputs)}" if stage.inputs else "")


def _value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _settings(name: str, stage: ManifestOperator) -> dict[str, str | None]:
    rule = dict(stage.rule or {})
    kind, settings = rule.pop("type", ""), ", ".join(f"{key}={_value(value)}" for key, value in sorted(rule.items()))
    return {
        f"{name}'s kind": stage.kind,
        "the result's source" if name == _PIPELINE else f"{name}'s inputs": ", ".join(stage.inputs) or None,
        **{f"{name}.{key}": "varies" for key in stage.varying},
        **{f"{name}.{key}": _value(value) for key, value in stage.parameters.items()},
        f"{name}'s rule": f"{kind}({settings})" if stage.rule else None,
        f"{name}'s cost": f"{stage.cost:g}" if stage.cost else None,
        f"{name}'s cost per candidate": f"{stage.cost_per_candidate:g}" if stage.cost_per_candidate else None,
    }


def _circumstances(manifest: Manifest) -> dict[str, str | None]:
    git = manifest.git
    return {
        "run file" if manifest.source == "trec_run" else "target": manifest.target or None,
        "k": None if manifest.k is None else str(manifest.k),
        **{name: ", ".join(sorted(manifest.revisions.get(name, ()))) or None for name in REVISIONS},
        "corpus contents": manifest.corpus_hash and manifest.corpus_hash[-12:],
        "commit": git.commit[:10] + " with local changes" * git.dirty if git and git.commit else None,
        "seed": None if manifest.seed is None else str(manifest.seed),
        "concurrency": str(manifest.execution.concurrency),
        "python": manifest.platform.get("python"),
    }
