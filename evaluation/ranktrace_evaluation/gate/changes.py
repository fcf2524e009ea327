"""What differs between the pipelines of two runs, as their manifests tell it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from ranktrace_evaluation.gate.results import PipelineChange
from ranktrace_evaluation.runs import REVISIONS, Manifest, ManifestOperator

OPERATOR = "operator "
"""How a change begins that adds or removes one."""
_PIPELINE = "pipeline"
_DEPENDENCIES_SHOWN = 8


def changes(old: Manifest, new: Manifest) -> Iterator[PipelineChange]:
    was, now = ({_name(operator): operator for operator in manifest.pipeline} for manifest in (old, new))
    for name in now | was:
        if name in was and name in now:
            yield from _differences(_settings(name, was[name]), _settings(name, now[name]))
        elif name != _PIPELINE:
            yield PipelineChange(f"{OPERATOR}{name}", _described(was.get(name)), _described(now.get(name)))
    yield from _differences(_conditions(old), _conditions(new))
    if old.source == new.source == "callable":
        # A package that only one run has is more often a difference between machines than one between pipelines.
        names = sorted(old.dependencies.keys() & new.dependencies.keys())
        moved = list(_differences(*({f"package {n}": m.dependencies[n] for n in names} for m in (old, new))))
        yield from moved[:_DEPENDENCIES_SHOWN]
        if len(moved) > _DEPENDENCIES_SHOWN:
            yield PipelineChange(f"{len(moved) - _DEPENDENCIES_SHOWN} more packages", "one version", "another")


def _name(operator: ManifestOperator) -> str:
    return _PIPELINE if operator.kind == _PIPELINE else operator.name


def _differences(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Iterator[PipelineChange]:
    return (PipelineChange(key, old.get(key), new.get(key)) for key in {**new, **old} if old.get(key) != new.get(key))


def _described(operator: ManifestOperator | None) -> str | None:
    if operator is None:
        return None
    return operator.kind + (f" of {', '.join(operator.inputs)}" if operator.inputs else "")


def _value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _settings(name: str, operator: ManifestOperator) -> dict[str, str | None]:
    rule = dict(operator.rule or {})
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
