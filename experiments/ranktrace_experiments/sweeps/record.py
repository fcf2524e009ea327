"""What a finished sweep keeps: which runs it made, and the pipeline behind each.

Figures are not copied here. Each run is an ordinary one: `load_run(store, each.run)` gives its queries, with their
scores, times and costs. Those times are fit to use as they are, as a cached stage is recorded with the time that it
took when it really ran; `SweepRun.latency` says whether that happened.

    with open_store(db) as store:
        sweep = find_sweep(store, "scifact")     # a name means its newest sweep; `sweeps(store)` lists them all
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ranktrace.internal import InputError
from ranktrace_collector import Result, Store
from ranktrace_evaluation.formats import listing

VERSION = 1
_SCOPE, _KIND = "sweeps", "sweep"


@dataclass(frozen=True)
class SweptStage:
    """One stage of one pipeline."""

    name: str
    """Its key in the config, which is also its operator's name. A `chunk` stage has no operator."""
    type: str
    kind: str
    """`chunk`, `rewrite`, `retrieve`, `fuse`, `rerank`, `select` or `generate`."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """All of them, with defaults and the grid's values filled in."""
    lane: int | None = None
    """Which of the parallel lanes it is in, from 0. None outside them."""


@dataclass(frozen=True)
class SweepRun:
    run: str
    """The run's id."""
    dataset: str
    label: str
    """Such as `bm25 + dense > rrf > rerank` or `bm25 (bm25.k=10)`. No two of a dataset are the same."""
    steps: tuple[SweptStage, ...]
    """In the order they run: lane by lane, and then the fusion."""
    grid: Mapping[str, Any] = field(default_factory=dict)
    """The values that the grid gave it, by `stage.parameter`."""
    latency: Literal["measured", "carried"] = "measured"
    """`carried` if some calls came from the cache, each with the time measured when it ran, in this sweep or before."""
    cached_calls: int = 0


@dataclass(frozen=True)
class Sweep:
    id: str
    name: str
    created_ns: int
    metrics: tuple[str, ...]
    """The first is the one that decides."""
    runs: tuple[SweepRun, ...]
    """Dataset by dataset, in the config's order."""
    version: int = VERSION


def save_sweep(store: Store, sweep: Sweep) -> None:
    store.put_result(Result(_SCOPE, _KIND, sweep.id, dataclasses.asdict(sweep), sweep.created_ns))


def sweeps(store: Store) -> list[Sweep]:
    """Newest first. Runs that have since been deleted are left out, and so is a sweep with none left."""
    if not (results := store.results(_SCOPE, _KIND)):
        return []
    stored, present = _read(reversed(results)), {run.id for run in store.runs()}
    found = [replace(sweep, runs=tuple(each for each in sweep.runs if each.run in present)) for sweep in stored]
    return [sweep for sweep in found if sweep.runs]


def find_sweep(store: Store, name_or_id: str) -> Sweep:
    known = sweeps(store)
    for sweep in (*(s for s in known if s.id == name_or_id), *(s for s in known if s.name == name_or_id)):
        return sweep
    if not known:
        raise InputError(f"no sweep {name_or_id!r}: this store has none. Make one with `ranktrace sweep`, or see --db.")
    raise InputError(f"no sweep {name_or_id!r}. The sweeps, newest first: {listing([s.name for s in known])}.")


def manifests(store: Store, sweep: Sweep) -> list[Mapping[str, Any]]:
    own = {each.run for each in sweep.runs}
    return [run.manifest for run in store.runs() if run.id in own]


def unlabelled(store: Store, sweep: Sweep) -> int:
    """How many of its queries have no judgments."""
    return max((int(manifest.get("unlabelled", 0)) for manifest in manifests(store, sweep)), default=0)


def _read(results: Iterable[Result]) -> Iterator[Sweep]:
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(Sweep)
    for result in results:
        if result.body.get("version") != VERSION:
            raise InputError(f"sweep {result.key} was stored by a newer ranktrace. Upgrade to read it.")
        try:
            yield adapter.validate_python(dict(result.body))
        except ValidationError as error:
            raise InputError(f"sweep {result.key} is damaged: {error.errors()[0]['msg']}. Run it again.") from None
