"""What an answer rests on, in words about the pipeline."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable

from ranktrace import rules
from ranktrace_replay import inferred_rules as inferred
from ranktrace_replay.change import Change, number
from ranktrace_replay.dataflow import RESULT
from ranktrace_replay.facts import Assumption, Facts
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.pipeline_profile import known_rule

SUBSET = "subset"
"""The detail of an `inferred` assumption that claims no more than that some of the input is returned."""
_AUDIT, _MOST_CLAUSES = 20, 3
_ORDER = ("inferred", "glue", "branch", "argument", "shape", "contents", "escape", "code")


def in_words(assumes: Iterable[Assumption], all_facts: Collection[Facts]) -> tuple[str, ...]:
    ordered = sorted(assumes, key=lambda assumption: (assumption.kind != "rule", assumption))
    return tuple(dict.fromkeys(_sentence(assumption, all_facts) for assumption in ordered))


def _sentence(assumption: Assumption, all_facts: Collection[Facts]) -> str:
    kind, name, _ = assumption
    knowing = [facts for facts in all_facts if not name or name.partition("#")[0] in facts.operators]
    if kind in _ORDER:
        return f"{capital(_clause(assumption, knowing[-1]))}."
    if kind == "reuse":
        return f"Results of {name} were reused, and a sample of searches that ran without reuse agreed."
    if kind == "stand_in":
        rule = type(knowing[0].rule(name)).__name__
        return f"The code of {name} cannot be given the new value, so its {rule} rule ran in its place."
    texts = {text for facts in knowing for text in facts.operators[name].rules}
    types = " or ".join(sorted({type(rule).__name__ for rule in map(known_rule, texts) if rule}))
    return f"{name} follows its {types} rule on inputs that were not recorded, too."


def inferred_reason(doubts: frozenset[Assumption], change: Change, facts: Facts) -> str:
    """Up to its semicolon, it can close a sentence."""
    if (found := facts.reasons.get((doubts, change))) is None:
        ordered = sorted(doubts, key=lambda doubt: (_ORDER.index(doubt.kind), doubt))
        clauses = list(dict.fromkeys(_clause(doubt, facts) for doubt in ordered))
        said = " and ".join(clauses[:_MOST_CLAUSES]) + " and the other assumptions hold" * bool(clauses[_MOST_CLAUSES:])
        size = facts.profile.size
        evidence = "the recorded searches suggest"
        command = f"--audit {_AUDIT} --callable MODULE:CALLABLE"
        if facts.run is not None:
            evidence = f"all {size:,} searches suggest" if size > 1 else "its one search suggests"
            command = f"`{shlex.join(['ranktrace', 'replay', facts.run, *change.flags, '--audit', str(_AUDIT)])}`"
        test = (
            "only --live can tell"
            if any(each.detail == "" and each.kind == "branch" for each in doubts)
            else f"test that with {command}"
        )
        found = facts.reasons[doubts, change] = f"if {said.replace(';', ',')}, as {evidence}; {test}"
    return found


def _clause(assumption: Assumption, facts: Facts) -> str:
    kind, name, detail = assumption
    fits = facts.profile.fits
    if kind == "inferred":
        return f"`{name}` {'returns some of its input' if detail == SUBSET else _behaviour(fits.get(name), facts)}"
    if kind == "glue":
        found = [(key[1], fit) for key, fit in fits.items() if isinstance(key, tuple) and key[0] == (name, int(detail))]
        glue, fit = max(found, key=lambda pair: len(pair[1].sample)) if found else (None, None)
        where = f" ({glue.where})" if glue and glue.where else ""
        return f"the code that makes {_slot(name, detail)}{where} {_behaviour(fit, facts)}"
    if kind == "branch":
        return f"the condition on what `{name}` returns{f' at {detail}' * bool(detail)} takes the same branch"
    if kind == "argument":
        return f"the argument `{detail}` of `{name}` only describes the candidates that it is given"
    if kind == "shape":
        return f"the code after `{name}` is adapted to use the input of `{name}` instead"
    if kind == "contents":
        return f"`{name}` leaves the candidates' texts and fields as they were"
    if kind == "escape":
        return f"the code at {detail} does nothing else to the search"
    return f"the code of {f'`{name}`' if name else 'the pipeline'}, which could not be followed, takes no other path"


def _behaviour(fit: Fit | None, facts: Facts) -> str:
    explanation = next(facts.standing(fit, fit.explanations), None) if fit else None
    if fit is None or explanation is None:
        return "returns some of its input"
    head, *stages = explanation.resolved(fit.sample[0].arguments, {})
    phrases = [_phrase(stage) for stage in (head, *stages) if stage != rules.TopK(None)]
    if "score" in explanation.reads and phrases:
        phrases[-1] = phrases[-1].replace("on its own", "by itself and the score that it came with")
    if (limit := stages[-1].max_length) is not None and not (stages[-1].is_cut or stages[-1].is_retriever):
        phrases += [] if explanation.main.is_fusion else [f"keeps the first {limit}"]
    return ", then ".join(phrases) or "passes its candidates on in their order"


_PHRASES: dict[type[rules.Rule], str] = {
    rules.Prefix: "returns the start of the same list when it is asked for fewer",
    rules.Dedupe: "drops repeated ids",
    rules.Predicate: "keeps or drops each candidate on its own",
    rules.Pointwise: "scores each candidate on its own",
    rules.Boost: "adjusts each score by an amount that depends on the candidate alone",
    rules.Budget: "keeps candidates as long as they fit in a budget",
    inferred.PostFiltered: "drops some of what it finds",
    inferred.Latest: "drops repeated ids",
    inferred.Sort: "sorts by score",
    inferred.Interleave: "takes from each lane in turn",
    inferred.Parents: "puts each chunk's parent in its place",
    inferred.Common: "keeps the candidates that every lane has",
    inferred.Scaled: "scales the scores of its list together",
    inferred.Gap: "is a threshold on scores",
    inferred.Rearranged: "picks by position",
    inferred.Scorer: "scores each candidate on its own",
    inferred.Order: "sorts candidates by some property of each",
}


def _phrase(rule: rules.Rule) -> str:
    if isinstance(rule, rules.FusionRule):
        weights = f"weights {', '.join(f'{weight:.4g}' for weight in rule.weights)}" if rule.weights else ""
        if isinstance(rule, rules.RRF):
            return f"is RRF with constant {number(rule.constant)}" + f" and {weights}" * bool(weights)
        if not isinstance(rule, rules.Weighted):
            return "is a Borda count" + f" with {weights}" * bool(weights)
        how = "adds up" if rule.combine == "sum" else "takes the greatest of"
        return f"{how} {rule.normalize or 'raw'} scores" + f" with {weights}" * bool(weights)
    if isinstance(rule, rules.Threshold):
        return f"keeps scores {f'from {rule.minimum}' if rule.maximum is None else f'up to {rule.maximum}'}"
    if isinstance(rule, rules.PerParent):
        return f"keeps {rule.cap} of each parent's chunks"
    return f"keeps the first {rule.max_length}" if rule.is_cut else _PHRASES[type(rule)]


def withdrawal(assumption: Assumption, how: str) -> str:
    kind, name, detail = assumption
    owner, _, slot = name.rpartition("/")
    subject = _slot(owner, slot) if slot.lstrip("-").isdecimal() and "/" in name else name
    opening = {
        "rule": f"The rule of {name} is wrong:",
        "explanation": f"An inference about {subject} is wrong: it",
        "argument": f"The argument `{detail}` of {name} depends on earlier results: it",
        "copy": f"{capital(_slot(name, detail if kind == 'copy' else '0'))} is not simply passed on: it",
        "branch": f"What {name} returns decides which operators run: it",
        "pure": f"{name} depends on more than its arguments: it",
    }.get(kind, f"An offline answer about {name}")
    return f"{opening} {how}."


def _slot(name: str, slot: str) -> str:
    return f"what {name or 'the pipeline'} returns" if int(slot) == RESULT else f"input {int(slot) + 1} of {name}"


def capital(text: str) -> str:
    return text[0].upper() + text[1:]
