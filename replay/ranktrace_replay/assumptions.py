"""What an answer rests on, in words about the pipeline."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ranktrace_replay.pipeline_profile import RESULT, Assumption, Facts, known_rule

_GENERAL = {
    "pure": (
        "Operators are deterministic, read only their arguments, and know a candidate by its id and score. "
        "What one changes in place matters only through what it returns, unless a recorded search shows otherwise."
    ),
    "branch": (
        "The change sends no search down a branch that no recorded search with the same calls took. "
        "Untraced code that never cut or sorted a list in place would not now."
    ),
}


def in_words(assumes: Iterable[Assumption], all_facts: Collection[Facts]) -> tuple[str, ...]:
    """The particular ones first."""
    ordered = sorted(
        assumes, key=lambda assumption: (assumption.kind in _GENERAL, assumption.kind != "rule", assumption)
    )
    return tuple(_assumption(assumption, all_facts) for assumption in ordered)


def _assumption(assumption: Assumption, all_facts: Collection[Facts]) -> str:
    kind, name, detail = assumption
    if kind in _GENERAL:
        return _GENERAL[kind]
    if kind == "reuse":
        return f"What {name} had already worked out was reused, as searches that were also run in full bore out."
    if kind == "copy":
        return f"{capital(_slot(name, detail))} is a copy that never cut or reordered anything, and would not now."
    if kind == "argument":
        record = next(f.profile.arguments[name, detail] for f in all_facts if (name, detail) in f.profile.arguments)
        if record.sources:
            return f"The argument `{detail}` of {name} always equalled one that was traced, and would still."
        always = record.first.value if record.first.faithful else "the same"
        return f"The argument `{detail}` of {name} was always {always}, and does not depend on earlier results."
    texts = {text for facts in all_facts if name in facts.operators for text in facts.operators[name].rules}
    types = " or ".join(sorted({type(rule).__name__ for rule in map(known_rule, texts) if rule}))
    if kind == "stand_in":
        rule = next(facts.rule(name) for facts in all_facts if name in facts.operators)
        return f"The code of {name} cannot be given the new value, so its {type(rule).__name__} rule ran in its place."
    return f"{name} follows its {types} rule beyond the inputs that it was recorded with."


def withdrawal(assumption: Assumption, how: str) -> str:
    kind, name, detail = assumption
    opening = {
        "rule": f"The rule of {name} is wrong:",
        "argument": f"The argument `{detail}` of {name} depends on earlier results: it",
        "copy": f"{capital(_slot(name, detail if kind == 'copy' else '0'))} is no plain copy: it",
        "branch": f"What {name} returns decides which operators run: it",
        "pure": f"{name} depends on more than its arguments: it",
    }.get(kind, f"An offline answer about {name}")
    return f"{opening} {how}."


def _slot(name: str, slot: str) -> str:
    return f"what {name or 'the pipeline'} returns" if int(slot) == RESULT else f"input {int(slot) + 1} of {name}"


def capital(text: str) -> str:
    return text[0].upper() + text[1:]
