"""A run in words and tables, for the terminal and for Markdown alike."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from ranktrace_evaluation import formats
from ranktrace_evaluation.findings.text import brief
from ranktrace_evaluation.formats import amount, listing, milliseconds, number, span
from ranktrace_evaluation.metrics import parse_metrics
from ranktrace_evaluation.reports.summary import Evaluation
from ranktrace_evaluation.runs import Execution, Manifest, ManifestOperator
from ranktrace_evaluation.sections import Section, Table

_OPERATOR_METRICS = 2
_LISTED = 10
_HASH = 12


def run_headline(result: Evaluation) -> str:
    stored = f" Stored as run {result.run}." if result.run else ""
    if result.unlabelled:
        return f"{unknown_quality(result)}{stored}"
    first, value = next(iter(result.metrics.items()))
    failed = f", of which {result.failed:,} failed and scored zero" if result.failed else ""
    text = f"{result.name} scores {first} {formats.metric(value)} on {formats.queries(result.n)}{failed}.{stored}"
    if result.unjudged:
        text += f" Left out for having no judgments: {formats.queries(result.unjudged)}."
    return text


def unknown_quality(result: Evaluation) -> str:
    """Of a run that has `unlabelled` queries."""
    share = "none" if result.unlabelled == result.n else f"only {result.n - result.unlabelled:,}"
    failed = f"; {result.failed:,} failed" if result.failed else ""
    ran = formats.queries(result.n)
    return f"The quality of {result.name} is not known: it ran {ran}, {share} with judgments{failed}."


def figures(result: Evaluation, *, every_metric: bool = False, diagnose: str | None = None) -> Iterator[Section]:
    """The headline, and then the run's numbers. `diagnose` is the command that shows its findings."""
    yield Section(sentences=[run_headline(result)])
    yield brief(result.findings, f"`{diagnose or f'ranktrace diagnose {result.run}'}`")
    metrics = {} if result.unlabelled else result.metrics
    rows = [(name, formats.metric(mean), span(*result.intervals[name])) for name, mean in metrics.items()]
    yield Section(table=Table(("metric", "mean", "95% interval"), rows, right=[1]))
    yield from details(result, every_metric=every_metric)


def details(result: Evaluation, *, every_metric: bool = False) -> Iterator[Section]:
    """The operators, what they took, and what was missed."""
    metrics = {} if result.unlabelled else result.metrics
    yield _operators(result, list(metrics)[: None if every_metric else _OPERATOR_METRICS])
    yield Section("Time and cost", items=list(_spending(result)))
    missed = [count for _, count in result.reasons]
    yield Section(
        f"Relevant documents that are not in the top {result.k} ({sum(missed):,} of {result.relevant:,})",
        items=[f"{count:>{len(number(missed[0]))},} {reason}" for reason, count in result.reasons],
    )
    stale = [f"{each.doc_id} was {each.change} (query {each.query_id})" for each in result.stale]
    yield Section(f"Stale judgments ({len(stale):,})", items=_few(stale))


def _operators(result: Evaluation, metrics: list[str]) -> Section:
    some_skipped = any(operator.n not in (0, result.n) for operator in result.operators)
    rows = [
        {
            "operator": each.name,
            "kind": each.kind,
            **{metric: formats.metric(each.metrics.get(metric)) for metric in metrics},
            "recall@all": formats.metric(each.recall),
            "candidates": number(each.candidates),
            "lost": "" if result.unlabelled else number(each.lost or None),
            "unknown": "" if result.unlabelled else number(each.unknown or None),
            "failed in": formats.queries(each.failed) if each.failed else "",
            **time_and_cost(each.latency_ms, each.cost_per_1000),
            "queries": number(each.n or None) if some_skipped else "",
        }
        for each in result.operators
    ]
    if rows and not result.unlabelled:
        # A metric that looks deeper than k is not of the top k.
        final = [name for name in metrics if (parse_metrics([name])[0].k or math.inf) <= result.k]
        scores = {name: formats.metric(result.metrics[name]) for name in final}
        rows.append({"operator": f"top {result.k}", "kind": "result", **scores, "lost": number(result.below_k or None)})
    table = Table.of(rows, text=("operator", "kind"), keep=() if result.unlabelled else ["lost"])
    return Section(table=table, notes=[f"The {each.name} {each.did}." for each in result.operators if each.did])


def time_and_cost(latency_ms: Mapping[str, float], cost_per_1000: float | None) -> dict[str, str]:
    """Three cells of a table, by heading."""
    times = {f"{at} ms": milliseconds(latency_ms.get(at)) for at in ("p50", "p95")}
    return times | {"cost/1,000": amount(cost_per_1000)}


def _spending(result: Evaluation) -> Iterator[str]:
    if result.latency_ms:
        yield f"latency: {_spread(result.latency_ms)}"
    for part, label in (("network", "on the network"), ("server", "in the service")):
        if part in result.timing_ms:
            yield f"latency {label}: {_spread(result.timing_ms[part])}"
    if result.retried:
        spent = f", which took a further {_spread(result.timing_ms['retry'])}" if "retry" in result.timing_ms else ""
        yield f"retried: {formats.queries(result.retried)}{spent}"
    if result.cost_per_1000 is not None:
        yield f"cost: about {amount(result.cost_per_1000)} per 1,000 queries, an estimate from declared prices"


def background(result: Evaluation, manifest: Manifest) -> Iterator[Section]:
    """What a report has beyond the figures."""
    yield Section("Failures", items=_few([f"{failure.query_id}: {failure.error}" for failure in result.failures]))
    if len(manifest.pipeline) > 1:
        rows = [(each.name, ", ".join(each.inputs), _parameters(each)) for each in manifest.pipeline]
        yield Section("Pipeline", table=Table(("operator", "takes", "parameters"), rows))
    git, machine = manifest.git, manifest.platform
    hashes = {"labels": manifest.label_hash, "queries": manifest.query_hash, "corpus": manifest.corpus_hash}
    facts = {
        "target": manifest.target + (f", k={manifest.k}" if manifest.k else ""),
        "data": ", ".join(dict.fromkeys(manifest.files.values())),
        "hashes": ", ".join(f"{part} {value[:_HASH]}" for part, value in hashes.items() if value),
        "revisions": "; ".join(f"{kind} {listing(values)}" for kind, values in manifest.revisions.items()),
        "options": _settings(
            {"limit": manifest.limit, "seed": None if manifest.seed is None else str(manifest.seed)}
            | vars(manifest.options)
            | {name: value for name, value in vars(manifest.execution).items() if value != getattr(Execution, name)}
        ),
        "git": git
        and f"{(git.commit or 'no commit')[:_HASH]} on {git.branch or 'no branch'}{', with local changes' * git.dirty}",
        "software": f"ranktrace {manifest.ranktrace}, Python {machine.get('python')}, {machine.get('system')}",
        "tags": ", ".join(manifest.tags),
        "notes": manifest.notes,
    }
    yield Section("Manifest", items=[f"{name}: {value}" for name, value in facts.items() if value])


def _settings(values: Mapping[str, object]) -> str:
    return ", ".join(name if value is True else f"{name}={value}" for name, value in values.items() if value)


def _parameters(operator: ManifestOperator) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in operator.parameters.items())


def _few(items: list[str]) -> list[str]:
    return items[:_LISTED] + ([f"and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else [])


def _spread(percentiles: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {formats.duration(ms)}" for name, ms in percentiles.items())
