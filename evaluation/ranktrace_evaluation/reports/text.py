"""A run in words and tables, for the terminal and for Markdown alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.gate.report import Section
from ranktrace_evaluation.reports.summary import Evaluation
from ranktrace_evaluation.runs import Execution, Manifest, ManifestOperator, listing

_OPERATOR_METRICS = 2
_LISTED = 10
_HASH = 12


def headline(result: Evaluation) -> str:
    stored = f" Stored as run {result.run}." if result.run else ""
    if result.unlabelled:
        return f"{unknown_quality(result)}{stored}"
    first, value = next(iter(result.metrics.items()))
    failed = f", of which {result.failed:,} failed and scored zero" if result.failed else ""
    text = f"{result.name} scores {first} {value:.4f} on {counted(result.n, 'query', 'queries')}{failed}.{stored}"
    if result.unjudged:
        text += f" Left out for having no judgments: {counted(result.unjudged, 'query', 'queries')}."
    return text


def unknown_quality(result: Evaluation) -> str:
    """Of a run that has `unlabelled` queries."""
    share = "none" if result.unlabelled == result.n else f"only {result.n - result.unlabelled:,}"
    failed = f"; {result.failed:,} failed" if result.failed else ""
    ran = counted(result.n, "query", "queries")
    return f"The quality of {result.name} is not known: it ran {ran}, {share} with judgments{failed}."


def figures(result: Evaluation, *, every_metric: bool = False) -> Iterator[Section]:
    metrics = {} if result.unlabelled else result.metrics
    if rows := [(m, f"{v:.4f}", "{:.4f} to {:.4f}".format(*result.intervals[m])) for m, v in metrics.items()]:
        yield Section(header=("metric", "mean", "95% interval"), rows=rows, right=(1,))
    if result.operators:
        yield _operators(result, list(metrics)[: None if every_metric else _OPERATOR_METRICS])
    if spending := list(_spending(result)):
        yield Section("Time and cost", spending)
    if result.misses:
        missed, width = sum(miss.count for miss in result.misses), len(f"{result.misses[0].count:,}")
        yield Section(
            f"Relevant documents that are not in the top {result.k} ({missed:,} of {result.relevant:,})",
            [f"{miss.count:>{width},} {miss.reason}" for miss in result.misses],
        )
    if result.stale:
        yield Section(
            f"Stale evidence ({counted(len(result.stale), 'judgment')})",
            _few([f"{each.doc_id} was {each.change} (query {each.query_id})" for each in result.stale]),
        )


def _operators(result: Evaluation, metrics: list[str]) -> Section:
    operators = [operator for operator in result.operators if operator.n or operator.lost]
    columns = {
        "operator": [operator.name for operator in operators],
        "kind": [operator.kind for operator in operators],
        **{metric: [_number(operator.metrics.get(metric), ".4f") for operator in operators] for metric in metrics},
        "recall@all": [_number(operator.recall, ".4f") for operator in operators],
        "candidates": [_number(operator.candidates, ",.0f") for operator in operators],
        "lost": [_number(operator.lost or None, ",") for operator in operators],
        **{f"{p} ms": [duration(operator.latency_ms.get(p)) for operator in operators] for p in ("p50", "p95")},
    }
    if result.unlabelled:
        del columns["recall@all"], columns["lost"]
    if any(operator.cost_per_1000 for operator in operators):
        columns["cost/1,000"] = [amount(operator.cost_per_1000) for operator in operators]
    if any(operator.n not in (0, result.n) for operator in operators):
        columns["queries"] = [_number(operator.n or None, ",") for operator in operators]
    return Section(header=list(columns), rows=list(zip(*columns.values(), strict=True)), right=range(2, len(columns)))


def _spending(result: Evaluation) -> Iterator[str]:
    if result.latency_ms:
        yield f"latency: {_spread(result.latency_ms)}"
    for part, label in (("network", "on the network"), ("server", "in the service")):
        if part in result.timing_ms:
            yield f"of it {label}: {_spread(result.timing_ms[part])}"
    if result.retried:
        spent = f", which took a further {_spread(result.timing_ms['retry'])}" if "retry" in result.timing_ms else ""
        yield f"retried: {counted(result.retried, 'query', 'queries')}{spent}"
    if result.cost_per_1000 is not None:
        yield f"cost: about {amount(result.cost_per_1000)} per 1,000 queries, an estimate from declared prices"


def background(result: Evaluation, manifest: Manifest) -> Iterator[Section]:
    """What a report has beyond the figures."""
    if result.failures:
        yield Section("Failures", _few([f"{failure.query_id}: {failure.error}" for failure in result.failures]))
    if len(manifest.pipeline) > 1:
        rows = [(stage.name, ", ".join(stage.inputs), _parameters(stage)) for stage in manifest.pipeline]
        yield Section("Pipeline", header=("operator", "takes", "parameters"), rows=rows)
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
        "git": git and f"{(git.commit or 'no commit')[:_HASH]} on {git.branch or 'no branch'}{', edited' * git.dirty}",
        "software": f"ranktrace {manifest.ranktrace}, Python {machine.get('python')}, {machine.get('system')}",
        "tags": ", ".join(manifest.tags),
        "notes": manifest.notes,
    }
    yield Section("Manifest", [f"{name}: {value}" for name, value in facts.items() if value])


def _settings(values: Mapping[str, object]) -> str:
    return ", ".join(name if value is True else f"{name}={value}" for name, value in values.items() if value)


def _parameters(stage: ManifestOperator) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in stage.parameters.items())


def _few(items: list[str]) -> list[str]:
    return items[:_LISTED] + ([f"and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else [])


def _spread(percentiles: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {duration(milliseconds)} ms" for name, milliseconds in percentiles.items())


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:,.{2 if milliseconds < 1 else 1 if milliseconds < 100 else 0}f}"


def amount(cost: float | None) -> str:
    return _number(cost, ",.2f" if cost and cost >= 0.1 else "#.2g")
