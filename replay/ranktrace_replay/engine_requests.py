"""The changes that a hybrid request to a search engine can make, for `suggest` to try, each in its client's terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, Call, Trace
from ranktrace.rules import RRF, Weighted
from ranktrace_replay import fusion_methods
from ranktrace_replay.change import LANCEDB_LINEAR, Change, fusion_spelling, number
from ranktrace_replay.inferred_rules import altered

_CONSTANTS = (1, 10, 30, 60, 120)
_QDRANT_CONSTANTS = (2, 10, 60)
_QDRANT_WEIGHTS = (0.25, 0.5, 2, 4)

Fusions = Iterator[tuple[RRF | Weighted, str]]


class _Fusion(NamedTuple):
    """As it was recorded."""

    rule: rules.Rule
    lanes: int
    highest_first: bool
    """No lane is of distances."""
    arguments: Mapping[str, Any]


def _listed(weights: Sequence[float]) -> str:
    return ", ".join(map(number, weights))


def _qdrant(own: _Fusion) -> Fusions:
    lanes = range(own.lanes)
    varied = lanes if own.lanes > 2 else lanes[:1]
    uneven = [[weight if at == lane else 1 for at in lanes] for lane in varied for weight in _QDRANT_WEIGHTS]
    for k in _QDRANT_CONSTANTS:
        for weights in (None, *uneven):
            given = f"k={k}" + (f", weights=[{_listed(weights)}]" if weights else "")
            rule = RRF(constant=k, weights=weights, first_rank=0, weighting="rank")
            yield rule, f"query=models.RrfQuery(rrf=models.Rrf({given}))"
    if own.highest_first:
        yield Weighted(normalize="dbsf"), "query=models.FusionQuery(fusion=models.Fusion.DBSF)"
        for weights in uneven:
            code = f"query=models.DbsfQuery(dbsf=models.Dbsf(weights=[{_listed(weights)}]))"
            yield Weighted(normalize="dbsf", weights=weights), code


def _lancedb(own: _Fusion) -> Fusions:
    for k in _CONSTANTS:
        yield RRF(constant=k), f".rerank(RRFReranker(K={k}))"
    for weights in fusion_methods.weightings(2):
        yield replace(LANCEDB_LINEAR, weights=weights), f".rerank(LinearCombinationReranker(weight={weights[0]}))"


def _milvus(own: _Fusion) -> Fusions:
    for k in _CONSTANTS:
        yield RRF(constant=k), f"ranker=RRFRanker(k={k})"
    # How Milvus normalizes a lane follows from its metric, which a rank fusion's rule does not show.
    normalize = own.rule.normalizers(own.lanes) if isinstance(own.rule, Weighted) else own.arguments.get("normalize")
    if not isinstance(normalize, list | tuple):
        return
    raw = ", norm_score=False" * (None in normalize)
    for shares in fusion_methods.weightings(own.lanes):
        weights = [share / max(1, *shares) for share in shares]  # It takes none above 1.
        yield Weighted(weights=weights, normalize=normalize), f"ranker=WeightedRanker({_listed(weights)}{raw})"


class _Client(NamedTuple):
    fusions: Callable[[_Fusion], Fusions]
    settings: Mapping[tuple[str, str], str]
    """By an operator's kind and a parameter: the code that sets it."""
    removals: Mapping[str, str]
    """By an operator's name, or else its kind."""


_CLIENTS = {
    "qdrant": _Client(
        _qdrant,
        {
            ("retrieve", "limit"): "models.Prefetch(..., limit={value})  # the prefetch of {name}",
            ("fuse", "limit"): "models.Prefetch(..., limit={value})  # the prefetch that fuses",
            ("filter", "minimum"): "query_points(..., score_threshold={value})",
            ("select", "limit"): "query_points(..., limit={value})",
        },
        {
            "retrieve": "# Leave out the prefetch of {name}, and any weight that it has.",
            "rerank": "# Make the prefetch that fuses the query itself, and keep the request's limit.",
            "filter": "query_points(..., score_threshold=None)",
        },
    ),
    # Its one limit is also the depth of both lanes, so none of them can be set alone.
    "lancedb": _Client(
        _lancedb,
        {},
        {
            "lancedb_vector": 'table.search(text, query_type="fts")  # with no reranker that only fuses',
            "lancedb_fts": 'table.search(vector, query_type="vector")  # with no reranker that only fuses',
        },
    ),
    "milvus": _Client(
        _milvus,
        {
            ("retrieve", "limit"): "AnnSearchRequest(..., limit={value})  # the request of {name}",
            ("select", "limit"): "hybrid_search(..., limit={value})",
        },
        {
            "retrieve": "# Leave out the AnnSearchRequest of {name}, and any weight that it has. "
            "If only L2 lanes are left, a WeightedRanker needs norm_score=True."
        },
    ),
}


def engine_of(calls: Sequence[tuple[Trace, Call]]) -> str | None:
    """The engine that ran these calls of one operator, as part of a hybrid request."""
    for trace, call in calls[:1]:
        if call.wiring.parent != PIPELINE and trace.calls[call.wiring.parent].is_hybrid:
            return rules.argument_values(call.wiring.arguments).get("engine")
    return None


def proposals(
    engine: str, calls: Sequence[tuple[Trace, Call]], usual: Mapping[Change, str | None]
) -> Mapping[Change, str | None]:
    """In place of the `usual` changes to an operator: those that a request can make, with the code for each."""
    if (client := _CLIENTS.get(engine)) is None:
        return dict.fromkeys(usual)
    call = calls[0][1]
    name, found = call.operator, dict[Change, str | None]()
    # A name comes from a trace, and must not become code.
    shown = name if name.isprintable() else "that lane"
    for change in usual:
        if change.without and (code := client.removals.get(name) or client.removals.get(call.kind)):
            found[change] = code.format(name=shown)
        for parameter, value in change.sets(name).items():
            if code := client.settings.get((call.kind, parameter)):
                found[change] = code.format(name=shown, value=value)
    if call.kind == "fuse" and (own := _recorded([each for _, each in calls if each.complete])):
        for rule, code in client.fusions(own):
            if settings := _settings(own.rule, rule):
                found[Change.of((), {f"{name}.{key}": value for key, value in settings.items()})] = code
    return found


def _recorded(calls: Sequence[Call]) -> _Fusion | None:
    """None unless all the requests fuse alike, since one line of code is to replace their fusion."""
    try:
        found = [(altered(rules.recorded(call), limit=None), len(call.received)) for call in calls]
    except ValueError:
        return None
    if not found or found.count(found[0]) < len(found):
        return None
    if not isinstance(found[0][0], RRF | Weighted):  # The code for a fusion would replace the reranker after a union.
        return None
    highest_first = all(scale is not None and scale.sign > 0 for scale in fusion_methods.scales(calls))
    return _Fusion(*found[0], highest_first, rules.argument_values(calls[0].wiring.arguments))


def _settings(own: rules.Rule, other: RRF | Weighted) -> dict[str, Any]:
    """What turns one into the other. Another value is a smaller step than another method."""
    old, new = rules.parameters(own), rules.parameters(other)
    differing = {
        key: value
        for key, value in new.items()
        if key not in ("ties", "float32") and _plain(value) != _plain(old.get(key))
    }
    is_tuned = type(own) is type(other) and differing.keys() <= {"constant", "weights"}
    return differing if is_tuned else {"rule": fusion_spelling(other)}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
