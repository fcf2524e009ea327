"""What an answer rests on, in words about the pipeline."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from ranktrace import rules
from ranktrace_evaluation.formats import joined
from ranktrace_replay import inferred_rules as inferred
from ranktrace_replay.change import Change, number
from ranktrace_replay.dataflow import RESULT
from ranktrace_replay.facts import Assumption, Facts, Untested
from ranktrace_replay.inference.explanation import Explanation
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.pipeline_profile import known_rule

SUBSET = "subset"
"""The detail of an `inferred` assumption that claims no more than that some of the input is returned."""
AUDIT = ("--audit", "20")
GENERATE = "--generate"
ONLY_LIVE = "only --live can tell"
"""Ends the reason of an inferred answer that no sample of other searches can settle."""
_MOST_CLAUSES, _MOST_NAMES = 3, 4
_ORDER = ("inferred", "glue", "answer", "branch", "argument", "shape", "contents", "escape", "code")
_RECORDED = "the recorded searches suggest"
_AND = ", and "
_SOME = "returns some of its input"
_NEEDS_LIVE = "Changes that reach it may now need --live"


def in_words(
    assumes: Collection[Assumption], untested: Collection[Untested], all_facts: Collection[Facts]
) -> tuple[str, ...]:
    """Those that are still untested come first."""
    sentences = [f"{capital(each.clause)}." for each in sorted(untested)]
    rest = {each for each in assumes if each.kind != "reuse"} - {each.assumption for each in untested}
    sentences += [_sentence(each, all_facts) for each in sorted(rest, key=lambda each: (each.kind != "rule", each))]
    if reused := sorted({each.name for each in assumes if each.kind == "reuse"}):
        sentences.append(f"Results of {joined(reused)} can be reused. A sample of searches without reuse agreed.")
    return tuple(dict.fromkeys(sentences))


def _sentence(assumption: Assumption, all_facts: Collection[Facts]) -> str:
    kind, name, _ = assumption
    knowing = [facts for facts in all_facts if not name or name.partition("#")[0] in facts.operators]
    if kind in _ORDER:
        return f"{capital(_clause(assumption, knowing[-1]))} (tested live)."
    if kind == "stand_in":
        rule = type(knowing[0].rule(name)).__name__
        return f"The code of {name} cannot be given the new value, so its {rule} rule ran in its place."
    texts = {text for facts in knowing for text in facts.operators[name].rules}
    types = " or ".join(sorted({type(rule).__name__ for rule in map(known_rule, texts) if rule}))
    return f"{name} follows its {types} rule on inputs that were not recorded, too."


def condition(untested: Collection[Untested]) -> str | None:
    """A clause that closes a summary. It states one assumption in full, and of several says what they are about."""
    if not untested:
        return None
    clauses, evidence = {each.clause for each in untested}, {each.evidence for each in untested}
    said = min(clauses)
    if len(clauses) > 1:
        names = sorted({f"`{each.assumption.name}`" if each.assumption.name else "the pipeline" for each in untested})
        about = f" about {joined(names)}" if len(names) <= _MOST_NAMES else ""
        said = f"{len(clauses)} assumptions{about} hold"
    return f"if {said}, as {min(evidence) if len(evidence) == 1 else _RECORDED}"


def inferred_reason(doubts: frozenset[Assumption], change: Change, facts: Facts) -> tuple[str, frozenset[Untested]]:
    """The reason starts with "if", and up to its semicolon it can close a sentence."""
    if (found := facts.reasons.get((doubts, change))) is None:
        evidence = _evidence(facts)
        # Without --generate, a live search ends before the code that follows the answer.
        at_end = any(each.kind == "answer" or (each.kind == "glue" and not each.name) for each in doubts)
        audit = (*AUDIT, GENERATE) if at_end and facts.profile.is_final else AUDIT
        command = f"{shlex.join(audit)}, naming your pipeline with --callable"
        if facts.run is not None:
            command = f"`{shlex.join(['ranktrace', 'replay', facts.run, *change.flags, *audit])}`"
        ordered = sorted(doubts, key=lambda doubt: (_ORDER.index(doubt.kind), doubt))
        untested = [Untested(doubt, _clause(doubt, facts), evidence) for doubt in ordered]
        clauses = list(dict.fromkeys(each.clause.replace(";", ",") for each in untested))
        clauses[_MOST_CLAUSES:] = ["the other assumptions hold"] * (len(clauses) > _MOST_CLAUSES)
        only_live = any(each.detail == "" and each.kind == "branch" for each in doubts)
        test = ONLY_LIVE if only_live else f"test that with {command}"
        found = f"if {_AND.join(clauses)}, as {evidence}; {test}", frozenset(untested)
        facts.reasons[doubts, change] = found
    return found


def presumed_ranking(generator: str, given: bool, facts: Facts) -> tuple[str, frozenset[Untested]]:
    """Like `inferred_reason`, for a live search that ended at its generator."""
    name, evidence = generator.partition("#")[0], _evidence(facts)
    assumption = Assumption("answer", name)
    clause = _clause(assumption, facts) if given else f"the final ranking is the last list before `{name}`"
    untested = Untested(assumption, clause, evidence)
    return f"if {clause}, as {evidence}; only --generate can tell", frozenset([untested])


def _evidence(facts: Facts) -> str:
    if facts.run is None:
        return _RECORDED
    return f"all {size:,} searches suggest" if (size := facts.profile.size) > 1 else "its one search suggests"


def condition_in(reason: str | None) -> str | None:
    """None unless the reason is that of an inferred answer."""
    return reason.partition(";")[0] if reason and reason.startswith("if ") else None


def short_condition_in(reason: str | None) -> str | None:
    """For a headline that has the assumptions listed below it."""
    found = condition_in(reason)
    return "if the assumptions below hold" if found and _AND in found else found


def _clause(assumption: Assumption, facts: Facts) -> str:
    kind, name, detail = assumption
    fits = facts.profile.fits
    if kind == "inferred":
        return f"`{name}` {_SOME if detail == SUBSET else _behaviour(fits.get(name), facts)}"
    if kind == "glue":
        found = [(key[1], fit) for key, fit in fits.items() if isinstance(key, tuple) and key[0] == (name, int(detail))]
        glue, fit = max(found, key=lambda pair: len(pair[1].sample)) if found else (None, None)
        where = f" ({glue.where})" if glue and glue.where else ""
        return f"{code_before(name, int(detail))}{where} {_behaviour(fit, facts)}"
    if kind == "answer":
        return f"the final ranking is the list that `{name}` is given"
    if kind == "branch":
        return f"the condition on what `{name}` returns{f' at {detail}' * bool(detail)} takes the same branch"
    if kind == "argument":
        return f"the argument `{detail}` of `{name}` only describes the candidates that it is given"
    if kind == "shape":
        return f"you adapt the code after `{name}` to use the input of `{name}` instead"
    if kind == "contents":
        return f"`{name}` leaves the candidates' texts and fields as they were"
    if kind == "escape":
        return f"the code at {detail} does nothing else to the search"
    return f"the code of {f'`{name}`' if name else 'the pipeline'}, which could not be followed, takes no other path"


def _behaviour(fit: Fit | None, facts: Facts) -> str:
    explanation = next(facts.standing(fit, fit.explanations), None) if fit else None
    return _SOME if fit is None or explanation is None else _explained(explanation, fit.sample[0].arguments)


def _explained(explanation: Explanation, arguments: Mapping[str, Any]) -> str:
    """A parameter that comes from an argument is given that name, since the change may set another value."""
    head, *stages = explanation.resolved(arguments, {})
    sources = [_sources(stage) for stage in (explanation.head or rules.TopK(None), *explanation.stages)]
    pairs = zip((head, *stages), sources, strict=True)
    phrases = [_phrase(stage, named) for stage, named in pairs if stage != rules.TopK(None)]
    if "score" in explanation.reads and phrases:
        phrases[-1] = phrases[-1].replace("on its own", "by itself and the score that it came with")
    last = stages[-1]
    unsaid = last.is_cut or last.is_retriever or (explanation.main.is_fusion and "limit" not in sources[-1])
    if last.max_length is not None and not unsaid:
        phrases.append(f"keeps the first {sources[-1].get('limit', last.max_length)}")
    return ", then ".join(phrases) or "keeps the candidates and their order"


_PHRASES: dict[type[rules.Rule], str] = {
    rules.Prefix: "returns the start of the same list when it is asked for fewer results",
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


def _phrase(rule: rules.Rule, named: Mapping[str, str]) -> str:
    if isinstance(rule, rules.FusionRule):
        weights = f"weights {', '.join(f'{weight:.4g}' for weight in rule.weights)}" if rule.weights else ""
        weights = f"weights {named['weights']}" if "weights" in named else weights
        if isinstance(rule, rules.RRF):
            constant = named.get("constant", number(rule.constant))
            return f"is RRF with constant {constant}" + f" and {weights}" * bool(weights)
        if not isinstance(rule, rules.Weighted):
            return "is a Borda count" + f" with {weights}" * bool(weights)
        how = "adds up" if rule.combine == "sum" else "takes the greatest of"
        flat = f" (a lane of equal scores gives {rule.flat:g})" if isinstance(rule, inferred.Blend) else ""
        ways = joined(rule.normalize) if isinstance(rule.normalize, list | tuple) else rule.normalize
        return f"{how} {ways or 'raw'} scores{flat}" + f" with {weights}" * bool(weights)
    if isinstance(rule, rules.Threshold):
        if rule.maximum is None:
            return f"keeps scores from {named.get('minimum', rule.minimum)}"
        return f"keeps scores up to {named.get('maximum', rule.maximum)}"
    if isinstance(rule, inferred.Subset):
        return _SOME + " in the same order" * rule.ordered
    if isinstance(rule, rules.Budget) and rule.overflow == "skip":
        return "keeps each candidate that still fits in a cap or a budget"
    if isinstance(rule, rules.PerParent):
        return f"keeps {named.get('cap', rule.cap)} of each parent's chunks"
    return f"keeps the first {named.get('limit', rule.max_length)}" if rule.is_cut else _PHRASES[type(rule)]


def disproved(explanation: Explanation, arguments: Mapping[str, Any], where: str) -> str:
    """Follows "what was inferred about NAME". Explanations may differ only in the arguments that they read."""
    said = _explained(explanation, arguments)
    sources = [each for stage in explanation.stages for each in _sources(stage).items()]
    unsaid = [f"the {name} from {source}" for name, source in sources if source not in said]
    return f"(it {said}{f', taking {joined(unsaid)}' if unsaid else ''}) did not hold {where}"


def _sources(rule: rules.Rule) -> dict[str, str]:
    """The parameters that come from arguments, each written with the arguments' names."""
    found = {}
    for name, value in rules.parameters(rule).items():
        written = joined([repr(each) for each in (value if isinstance(value, list | tuple) else [value])])
        plain, arguments = re.subn(r"rt\.arg\('(.*?)'\)", r"`\1`", written)
        if arguments:
            found[name] = plain
    return found


def withdrawal(assumption: Assumption, how: str, facts: Facts) -> str:
    """What a live run disproved, and what follows. `facts` already go without it."""
    kind, name, detail = assumption
    if kind == "explanation":
        owner, _, slot = name.rpartition("/")
        subject = code_before(owner, int(slot)) if slot.lstrip("-").isdecimal() and "/" in name else name
        fits = (fit for fit in facts.profile.fits.values() if fit.name == name)
        others = any(next(facts.standing(fit, fit.explanations), None) for fit in fits)
        rest = "Another explanation still fits the traces, so there is nothing to fix"
        return f"What was inferred about {subject} {how}. {rest if others else _NEEDS_LIVE}."
    if kind == "rule":
        return f"The rule of {name} is wrong: {how}. Correct or remove its rule=, and record the searches again."
    opening = {
        "argument": f"The argument `{detail}` of {name} depends on earlier results: it",
        "copy": f"{capital(_slot(name, detail if kind == 'copy' else '0'))} is not simply passed on: it",
        "branch": f"What {name} returns decides which operators run: it",
        "pure": f"{name} depends on more than its arguments: it",
    }.get(kind)
    if opening is None:
        return f"An offline answer about {name} {how}. Changes to {name} now need --live."
    return f"{opening} {how}. {_NEEDS_LIVE}."


def code_before(name: str, slot: int) -> str:
    """The application's code that makes one of an operator's inputs, or a result."""
    if slot == RESULT:
        return f"the code at the end of {name or 'the pipeline'}"
    return f"the code before {f'input {slot + 1} of ' * bool(slot)}{name}"


def _slot(name: str, slot: str) -> str:
    return f"what {name or 'the pipeline'} returns" if int(slot) == RESULT else f"input {int(slot) + 1} of {name}"


def capital(text: str) -> str:
    return text[0].upper() + text[1:]
