"""Pairing the queries of two runs, what differs between their pipelines, and whether they can be compared at all."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

from ranktrace import rules
from ranktrace.internal import Call
from ranktrace_evaluation import formats
from ranktrace_evaluation.formats import counted, exact_percent, listing, some_queries
from ranktrace_evaluation.gate.policy import Policy
from ranktrace_evaluation.gate.results import PipelineChange
from ranktrace_evaluation.identifiers import any_hashed
from ranktrace_evaluation.reports.warnings import commonest_cause
from ranktrace_evaluation.runs import REVISIONS, JudgedQuery, Manifest, ManifestOperator, Options, Run

OPERATOR = "operator "
"""How a change begins that adds or removes one."""
_PIPELINE = "pipeline"
_DEPENDENCIES_SHOWN = 8


def changes(old: Manifest, new: Manifest) -> Iterator[PipelineChange]:
    was, now = ({_name(operator): operator for operator in manifest.pipeline} for manifest in (old, new))
    for name in now | was:
        if name in was and name in now:
            yield from _pipeline_differences(_settings(name, was[name]), _settings(name, now[name]))
        elif name != _PIPELINE:
            yield PipelineChange(f"{OPERATOR}{name}", _described(was.get(name)), _described(now.get(name)))
    yield from _pipeline_differences(_conditions(old), _conditions(new))
    if old.source == new.source == "callable":
        # A package that only one run has is more often a difference between machines than one between pipelines.
        names = sorted(old.dependencies.keys() & new.dependencies.keys())
        moved = list(_pipeline_differences(*({f"package {n}": m.dependencies[n] for n in names} for m in (old, new))))
        yield from moved[:_DEPENDENCIES_SHOWN]
        if len(moved) > _DEPENDENCIES_SHOWN:
            yield PipelineChange(f"{len(moved) - _DEPENDENCIES_SHOWN} more packages", "one version", "another")


def _name(operator: ManifestOperator) -> str:
    return _PIPELINE if operator.kind == _PIPELINE else operator.name


def _pipeline_differences(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Iterator[PipelineChange]:
    return (PipelineChange(key, old.get(key), new.get(key)) for key in {**new, **old} if old.get(key) != new.get(key))


def _described(operator: ManifestOperator | None) -> str | None:
    if operator is None:
        return None
    return operator.kind + (f" of {', '.join(operator.inputs)}" if operator.inputs else "")


def _value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _settings(name: str, operator: ManifestOperator) -> dict[str, str | None]:
    rule = dict(operator.rule or {})
    with contextlib.suppress(ValueError):  # A setting that was not recorded has its default, which is no change.
        rule = json.loads(rules.to_json(rules.from_json(json.dumps(rule))))
    kind, settings = rule.pop("type", ""), ", ".join(f"{key}={_value(value)}" for key, value in sorted(rule.items()))
    return {
        f"{name}'s kind": operator.kind,
        "the result's source" if name == _PIPELINE else f"{name}'s inputs": ", ".join(operator.inputs) or None,
        **{f"{name}.{key}": "varies" for key in operator.varying},
        **{f"{name}.{key}": _value(value) for key, value in operator.parameters.items()},
        f"{name}'s rule": f"{kind}({settings})" if operator.rule else None,
        f"{name}'s cost": f"{operator.cost:g}" if operator.cost else None,
        f"{name}'s cost per candidate": f"{operator.cost_per_candidate:g}" if operator.cost_per_candidate else None,
    }


def _conditions(manifest: Manifest) -> dict[str, str | None]:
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


_JUDGE_TOGETHER = (
    "Give both original runs to one `ranktrace judge`, and compare its copies; or evaluate both on one qrels file."
)


@dataclass(frozen=True)
class QueryPair:
    before: JudgedQuery
    after: JudgedQuery

    @property
    def id(self) -> str:
        return self.before.id

    @property
    def same_ids(self) -> bool:
        """Whether a document has one id in both runs. It has not if they were hashed differently."""
        return self.before.judgments.grades.keys() == self.after.judgments.grades.keys()


def call_of(query: JudgedQuery, operator: str | None) -> Call | None:
    """The call of an operator, or with no name, of the pipeline."""
    if query.trace is None or operator is None:
        return query.trace.root if query.trace else None
    return next((call for call in query.trace.calls if call.name == operator), None)


@dataclass(frozen=True)
class Side:
    role: str
    run: Run
    manifest: Manifest


class _Warning(str):
    """A difference that does not block. Any that is not marked so does."""


def blocks_and_warnings(
    old: Side, new: Side, pairs: Sequence[QueryPair], policy: Policy
) -> tuple[list[str], list[str]]:
    found: list[str] = []
    if old.run.id == new.run.id:
        same = f"both sides are one run, {old.run.id}, so no change was tested. A name means its newest run."
        found.append(_Warning(same))
    found += _query_sets(old, new, pairs, policy)
    for side in (new, old):
        found += _failures(side, pairs, policy.max_failure_rate)
    found += _labellers(old, new)
    found += _labels(old, new, pairs)
    for side in (new, old):
        found += _judgments_and_index(side, pairs)
    found += _revisions(old.manifest, new.manifest, policy, all(pair.after.judgments.by_text for pair in pairs))
    blocks = [text for text in found if not isinstance(text, _Warning)]
    return blocks, [str(text) for text in found if isinstance(text, _Warning)]


def timing_difference(old: Manifest, new: Manifest) -> str | None:
    """Why one run's latency says nothing of the other's, if their manifests show it."""
    before, after = (
        {"concurrency": m.execution.concurrency, **{key: m.platform.get(key) for key in ("system", "machine", "cpus")}}
        | {"Ray workers": m.execution.workers}
        for m in (old, new)
    )
    differences = [f"{key} {before[key]} and {after[key]}" for key in before if before[key] != after[key]]
    return f"the runs were timed under different conditions ({'; '.join(differences)})" if differences else None


def _query_sets(old: Side, new: Side, pairs: Sequence[QueryPair], policy: Policy) -> Iterator[str]:
    common = {pair.id for pair in pairs}
    if not pairs:
        was, now = (listing([query.id for query in side.run.queries], 3) for side in (old, new))
        yield f"The runs have no query in common. The baseline has {was}; the candidate has {now}."
        return
    for side, other in ((new, old), (old, new)):
        if not (lacking := [query.id for query in other.run.queries if query.id not in common]):
            continue
        theirs = formats.queries(len(other.run.queries))
        lacks = f"{side.role} lacks {len(lacking):,} of the {other.role}'s {theirs} ({listing(lacking, 3)})"
        if side.manifest.limit == len(side.run.queries):
            lacks += f", as it was made with --limit {side.manifest.limit}"
        if "queries" in policy.expect_changed:
            yield _Warning(f"the {lacks}; only the {len(pairs):,} in both are compared.")
        else:
            option = f"put `expect_changed: [queries]` in the policy to compare the {len(pairs):,} in both"
            yield f"The {lacks}. Evaluate both on the same queries, or {option}."
    if len(pairs) == old.manifest.limit == new.manifest.limit:
        first = f"both runs were made with --limit {len(pairs)}. A file's first queries may not be like the rest."
        yield _Warning(first)
    if unrun := sorted(set(old.manifest.missing) & set(new.manifest.missing)):
        untested = f"{some_queries(unrun)} had judgments but no text, and neither run has them."
        if "queries" in policy.expect_changed:
            yield _Warning(untested)
        else:
            option = "put `expect_changed: [queries]` in the policy to compare the rest"
            yield f"{untested} Add their texts, remove their judgments, or {option}."


def _failures(side: Side, pairs: Sequence[QueryPair], rate: float) -> Iterator[str]:
    queries = [pair.before if side.role == "baseline" else pair.after for pair in pairs]
    if not (errors := {query.id: query.error for query in queries if query.error is not None}):
        return
    cause = commonest_cause(errors)
    failed = f"{side.role} failed on {len(errors):,} of {formats.queries(len(queries))} ({listing(errors, 3)})"
    if len(errors) / len(queries) > rate:
        yield f"The {failed}, and the policy allows {exact_percent(rate) if rate else 'none'}. {cause}"
    else:
        effect = "are left out" if side.role == "baseline" else "score zero"
        yield _Warning(f"the {failed}, which {effect}. {cause}")


def _labellers(old: Side, new: Side) -> Iterator[str]:
    for side in (new, old):
        if unlabelled := side.manifest.unlabelled:
            yield (
                f"The {side.role} has no judgments for {formats.queries(unlabelled)}. Label both runs with "
                "`ranktrace judge` and compare its copies, or evaluate without --include-unjudged."
            )
    was, now = old.manifest.model_labels, new.manifest.model_labels
    if was and now and (was.model, was.only_unjudged) != (now.model, now.only_unjudged):
        yield f"The runs were model-labelled in different ways. {_JUDGE_TOGETHER}"
    elif was and now:
        yield from (_Warning(text) for text in dict.fromkeys([now.caution, was.caution]))
    elif was or now:
        one, other = (old, new) if was else (new, old)
        yield f"The {one.role} is model-labelled, and the {other.role} is not. {_JUDGE_TOGETHER}"


def _labels(old: Side, new: Side, pairs: Sequence[QueryPair]) -> Iterator[str]:
    was, now = old.manifest, new.manifest
    relabelled = [pair for pair in pairs if pair.before.judgments.grades != pair.after.judgments.grades]
    some = some_queries([pair.id for pair in relabelled])
    # The hash is of raw ids, so it sees through redaction; but it is of a whole run, so it cannot speak for a part.
    if relabelled and was.label_hash is not None and was.label_hash == now.label_hash:
        yield _Warning(
            f"the runs hash document ids differently, so on {some} no document can be followed from one to the other. "
            "The scores are not affected."
        )
    elif relabelled and was.model_labels and now.model_labels:
        yield f"The runs have different model-made labels for {some}. {_JUDGE_TOGETHER}"
    elif relabelled and not (was.model_labels or now.model_labels):
        hashed = any_hashed([*relabelled[0].before.relevant, *relabelled[0].after.relevant])
        yield (
            f"The runs have different judgments for {some}{', or hash ids with different keys' if hashed else ''}. "
            "Evaluate the baseline again with the candidate's judgments."
        )
    for option in fields(Options):
        if (before := getattr(was.options, option.name)) != (after := getattr(now.options, option.name)):
            yield (
                f"The runs were scored differently: {option.name} is {before} in the baseline and {after} in the "
                "candidate. Evaluate both with the same options."
            )
    if was.chunks and now.chunks and was.chunks != now.chunks:
        one, other = (old, new) if was.chunks == "by_parent" else (new, old)
        yield (
            f"The runs were scored differently: chunks earn their parent's grade in the {one.role}, and not in the "
            f"{other.role}. Evaluate both with --match-on and the field that names a chunk's document."
        )
    reworded = [pair.id for pair in pairs if _reworded(pair)]
    same_ids = len(pairs) == len(old.run.queries) == len(new.run.queries)
    if was.query_hash and now.query_hash and was.query_hash != now.query_hash and (reworded or same_ids):
        what = f"texts for {some_queries(reworded)}" if reworded else "texts, filters or time anchors"
        yield f"The runs' queries have different {what}. Evaluate both with the same queries file."


def _reworded(pair: QueryPair) -> bool:
    texts = {trace.query for trace in (pair.before.trace, pair.after.trace) if trace and trace.query_intact}
    return len(texts - {None}) > 1


def _judgments_and_index(side: Side, pairs: Sequence[QueryPair]) -> Iterator[str]:
    manifest, common = side.manifest, {pair.id for pair in pairs}
    if stale := [each for each in manifest.stale if each.query_id in common]:
        documents = listing([f"{each.doc_id} was {each.change}" for each in stale], 3)
        yield (
            f"The {side.role} has {counted(len(stale), 'stale judgment')}: since they were judged, {documents}. "
            "This is not a ranking regression. Judge them again, or restore the documents."
        )
    if manifest.index_incomplete:
        yield f"The {side.role}'s index was declared incomplete. Evaluate it again when indexing is done."
    if manifest.unverified:
        pins = f"{counted(manifest.unverified, 'pinned judgment')} of the {side.role} may be stale"
        yield _Warning(f"{pins}: it was evaluated without --corpus, so they were not checked.")
    if manifest.pending and side.role == "candidate":
        yield _Warning(f"the scores rest on {counted(manifest.pending, 'judgment')} awaiting review.")
    for name, values in manifest.revisions.items():
        if len(values) > 1 and name == "version":
            mixed = f"The {side.role} was answered by several versions of the pipeline: {listing(values, 3)}."
            yield f"{mixed} Evaluate it again on one."
        elif len(values) > 1:
            yield _Warning(f"the {side.role} mixes several {name} revisions: {listing(values, 3)}.")


def _revisions(old: Manifest, new: Manifest, policy: Policy, by_text: bool) -> Iterator[str]:
    for name in ("corpus", "index", "model"):
        if name in policy.expect_changed:
            continue
        remedy = f"If that is the change under test, put `expect_changed: [{name}]` in the policy."
        before, after = (sorted(manifest.revisions.get(name, ())) for manifest in (old, new))
        if before != after:
            was, now = (listing(values, 3) or "not declared" for values in (before, after))
            yield f"The {name} is {was} in the baseline and {now} in the candidate. {remedy}"
        elif name == "corpus" and old.corpus_hash != new.corpus_hash:
            if old.corpus_hash and new.corpus_hash and by_text:
                yield _Warning("the runs' corpora differ, as they do after re-chunking. Passages are judged in both.")
            elif old.corpus_hash and new.corpus_hash:
                yield f"The runs' corpora have different contents. {remedy}"
            else:
                yield _Warning("only one run was given a corpus, so a change to it would not show.")
