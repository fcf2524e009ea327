"""From a config's pipelines, grid and ablations to every pipeline that is to be run."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ranktrace._errors import InputError
from ranktrace._redaction import Redactor
from ranktrace_experiments.stages.base import Stage
from ranktrace_experiments.sweeping.config import Config, ConfigError, choices, validated
from ranktrace_experiments.sweeping.pipelines import Chain, Node, Pipeline, chain_of, describe, flaw, nested, nodes

MAX_PIPELINES = 1_000
MAX_ABLATED = 10
_MAX_VARIANTS = 5 * MAX_PIPELINES
"""Counting those that come up twice."""
_TOO_MANY = f"this makes more than {MAX_PIPELINES:,} pipelines. Narrow the grid or the ablations."


def expand(config: Config, shown: str) -> list[Pipeline]:
    """A pipeline that comes up twice is run once. Those that the config lists come first."""
    given = config.pipelines
    listed = list(given.items()) if isinstance(given, dict) else [(None, steps) for steps in given]
    if problems := list(_unknown_names(config, [steps for _, steps in listed])):
        raise ConfigError(shown, problems)
    found: dict[str, Pipeline] = {}
    labels: set[str] = set()

    def add(name: str | None, chain: Chain, values: Mapping[str, Any]) -> None:
        present = {node.name for _, node in nodes(chain)}
        grid = {key: value for key, value in values.items() if _stage(key) in present}
        key = json.dumps(nested(chain, lambda node: [node.name, repr(node.stage)]))
        if key in found:
            return
        if len(found) == MAX_PIPELINES:
            raise InputError(_TOO_MANY)
        grid = public(grid)
        settings = ", ".join(f"{key}={_text(value)}" for key, value in grid.items())
        first = (name or describe(chain)) + (f" ({settings})" if grid else "")
        tries = itertools.chain([first], (f"{first} ({number})" for number in itertools.count(2)))
        label = next(each for each in tries if each not in labels)
        labels.add(label)
        found[key] = Pipeline(label, chain, grid)

    variants: list[tuple[Chain, dict[str, Any]]] = []
    try:
        for name, steps in listed:
            if name is not None and not (name.strip() and name.isprintable()):
                problems.append(f"{name!r} cannot name a pipeline. Give it some printable text.")
            for chain, values in _on_grid(config, steps):
                if cause := flaw(chain):
                    problems.append(f"pipeline `{name or describe(chain)}`: {cause}")
                if len(variants) == _MAX_VARIANTS:
                    raise InputError(_TOO_MANY)
                variants.append((chain, values))
                add(name, chain, values)
        for chain, values in () if problems or not config.ablations else variants:
            for shorter in _ablated(chain, config.ablations if isinstance(config.ablations, list) else config.stages):
                add(None, shorter, values)
    except ConfigError as error:
        problems += error.problems
    except InputError as error:
        problems.append(str(error))
    if problems:
        raise ConfigError(shown, problems)
    return list(found.values())


def public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As they may be stored: without what looks like a key."""
    return Redactor().metadata(settings)


def _stage(key: str) -> str:
    return key.partition(".")[0]


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() and value else json.dumps(value)


def _names(steps: Any) -> Iterator[str]:
    for step in steps:
        yield from [step] if isinstance(step, str) else _names(step)


def _unknown_names(config: Config, listed: Sequence[Any]) -> Iterator[str]:
    used = dict.fromkeys(_names(listed))
    ablated = config.ablations if isinstance(config.ablations, list) else []
    for section, names in (("pipelines", used), ("grid", map(_stage, config.grid)), ("ablations", ablated)):
        for name in names:
            if name not in config.stages:
                yield f"`{section}` names {name!r}, which is not in `stages`. {choices(name, config.stages)}"
            elif name not in used:
                yield f"`{section}` names {name!r}, which no pipeline has. Add it to one, or remove it here."
    for key in config.grid:
        if "." not in key or key.partition(".")[2] == "type":
            yield f"`grid` has {key!r}. Write STAGE.PARAMETER, as in `bm25.k: [10, 100]`; the type cannot vary."


def _on_grid(config: Config, steps: Sequence[Any]) -> Iterator[tuple[Chain, dict[str, Any]]]:
    used = set(_names(steps))
    axes = {key: values for key, values in config.grid.items() if _stage(key) in used}
    if math.prod(map(len, axes.values())) > MAX_PIPELINES:
        raise InputError(_TOO_MANY)
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        named = {name: Node(name, _changed(name, config.stages[name], values)) for name in used}
        yield chain_of(steps, named.__getitem__), values


def _changed(name: str, stage: Stage, values: Mapping[str, Any]) -> Stage:
    fields: dict[str, Any] = {key: getattr(stage, key) for key in stage.model_fields_set}
    changes = {key.partition(".")[2]: value for key, value in values.items() if _stage(key) == name}
    for path, value in changes.items():
        field, _, inner = path.partition(".")
        if inner and field in type(stage).model_fields:
            # One level deeper: a factory's option, or a setting of a nested stage.
            outer = fields.get(field, getattr(stage, field))
            if isinstance(outer, Mapping) or hasattr(outer, "model_dump"):
                fields[field] = {**dict(outer), inner: value}
                continue
        fields[path] = value
    return validated(type(stage), fields, f"the grid of stage {name}") if changes else stage


def _ablated(chain: Chain, removable: Collection[str]) -> Iterator[Chain]:
    """Every valid subsequence that lacks only removable stages, longest first."""
    places = [place for place, (_, node) in enumerate(nodes(chain)) if node.name in removable]
    if len(places) > MAX_ABLATED:
        raise InputError(f"`ablations` covers more than {MAX_ABLATED} stages of `{describe(chain)}`. Name fewer.")
    for size in range(1, len(places) + 1):
        for gone in itertools.combinations(reversed(places), size):
            if flaw(shorter := _without(chain, gone)) is None:
                yield shorter


def _without(chain: Chain, gone: Collection[int]) -> Chain:
    """A fusion loses the weight of a lane that goes, and goes itself when one lane is left."""
    place = itertools.count()
    shorter: list[Any] = []
    left: list[int] = []
    for step in chain:
        if not isinstance(step, Node):
            lanes = [tuple(node for node in lane if next(place) not in gone) for lane in step]
            left = [number for number, lane in enumerate(lanes) if lane]
            shorter += lanes[left[0]] if len(left) == 1 else [tuple(filter(None, lanes))]
        elif next(place) in gone or (step.stage.kind == "fuse" and len(left) < 2):
            continue
        elif step.stage.kind == "fuse" and (weights := getattr(step.stage, "weights", None)):
            shorter.append(Node(step.name, step.stage.model_copy(update={"weights": tuple(weights[n] for n in left)})))
        else:
            shorter.append(step)
    return tuple(shorter)
