"""Finding the pipelines of a sweep that differ by one stage."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ranktrace_experiments.sweeps.record import SweepRun, SweptStage


@dataclass(frozen=True)
class PipelinePair:
    stage: str
    change: str
    added: bool
    before: str
    after: str
    """Labels."""


def pairs(runs: Sequence[SweepRun]) -> list[PipelinePair]:
    """Every addition; then each alternative for a stage against the first, so that a grid of n gives n - 1 pairs."""
    # Parameters are stored redacted and cut short, so two pipelines may look alike. Neither can be a baseline.
    alike = Counter(_shape(run.steps) for run in runs)
    distinct = [run for run in runs if alike[_shape(run.steps)] == 1]
    labels = {_shape(run.steps): run.label for run in distinct}
    found: dict[tuple[str, str], PipelinePair] = {}
    for run in runs:
        for step, change, rest in _reductions(run):
            if before := labels.get(_shape(rest)):
                found.setdefault((before, run.label), PipelinePair(step.name, change, True, before, run.label))
    firsts: dict[Hashable, tuple[str, SweptStage]] = {}
    for run in distinct:
        for at, step in enumerate(run.steps):
            blanked = (*run.steps[:at], SweptStage("", "", step.kind, lane=step.lane), *run.steps[at + 1 :])
            before, other = firsts.setdefault(_shape(blanked), (run.label, step))
            if _identity(other) != _identity(step):
                found.setdefault(
                    (before, run.label), PipelinePair(step.name, _swap(other, step, run), False, before, run.label)
                )
    return list(found.values())


def _reductions(run: SweepRun) -> Iterator[tuple[SweptStage, str, Sequence[SweptStage]]]:
    steps = run.steps
    for at, step in enumerate(steps):
        rest = [*steps[:at], *steps[at + 1 :]]
        yield step, f"add {_named(step, run)}", rest
        if step.lane is None:
            continue
        # A second lane cannot come without a fusion, so the two count as one addition.
        start = next((n + 1 for n in reversed(range(at)) if rest[n].lane is None), 0)
        end = next((n for n in range(at, len(rest)) if rest[n].lane is None), len(rest))
        lanes = {each.lane for each in rest[start:end]}
        if step.lane in lanes or end == len(rest) or rest[end].kind != "fuse":
            continue
        fusion = rest[end]
        if len(lanes) == 1:
            alone = [replace(each, lane=None) for each in rest[start:end]]
            change = f"add {_named(step, run)}, with {_named(fusion, run)}"
            yield step, change, [*rest[:start], *alone, *rest[end + 1 :]]
        elif weights := fusion.parameters.get("weights"):
            fewer = {**fusion.parameters, "weights": [*weights[: step.lane], *weights[step.lane + 1 :]]}
            yield step, f"add {_named(step, run)}", [*rest[:end], replace(fusion, parameters=fewer), *rest[end + 1 :]]


def _named(step: SweptStage, run: SweepRun) -> str:
    """With its values from the grid, which tell it from the same stage in another pipeline."""
    own = [
        f"{key.partition('.')[2]}={_text(value)}" for key, value in run.grid.items() if key.startswith(f"{step.name}.")
    ]
    return f"{step.name} ({', '.join(own)})" if own else step.name


def _shape(steps: Sequence[SweptStage]) -> Hashable:
    """Equal for pipelines that do the same, however their lanes are numbered."""
    return tuple((lane is None, tuple(map(_identity, run))) for lane, run in groupby(steps, lambda step: step.lane))


def _identity(step: SweptStage) -> tuple[str, str, str]:
    return step.name, step.kind, _text(dict(step.parameters))


def _swap(old: SweptStage, new: SweptStage, run: SweepRun) -> str:
    if old.name != new.name:
        return f"replace {old.name} with {_named(new, run)}"
    return ", ".join(_changes(new.name, old.parameters, new.parameters))


def _changes(path: str, old: object, new: object) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _changes(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new or _text(old) != _text(new):
        yield f"{path} from {_text(old)} to {_text(new)}"


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
