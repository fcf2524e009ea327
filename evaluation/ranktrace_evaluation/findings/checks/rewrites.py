"""Whether lanes and rerankers are given something worth searching for."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ranktrace.internal import PIPELINE
from ranktrace_evaluation.findings.checks.scores import unrelated_queries
from ranktrace_evaluation.findings.operators import (
    Evidence,
    Operator,
    SampledNode,
    commonest,
    distinct,
    fault_if,
    words_of,
)
from ranktrace_evaluation.formats import shortened

_CHATTER = re.compile(r"</?think>|```|\{(query|question|input)\}|^\W*(sure\b[,!]|here (is|are) |i('m| am) sorry)", re.I)
_QUERY_NAMES = ("query", "question", "q", "query_text", "query_str")
_RECENT = 12


def _text(call: SampledNode) -> str | None:
    """What it returned, if that is recorded. Several queries are a line each."""
    return call.node.call.text if call.node.call else None


def _has_a_blank(call: SampledNode, operator: Operator) -> bool:
    """A blank line in one passage is no query, so there must be a call of a lane for every line."""
    lines = (_text(call) or "").split("\n")
    lanes = Counter(peer.name for peer in operator.peers[call.search] if peer.kind == "retrieve")
    blank = [not line.strip() for line in lines]
    return all(blank) or (any(blank) and not {len(lines), len(lines) + 1}.isdisjoint(lanes.values()))


def _searched(call: SampledNode, operator: Operator) -> bool:
    """Whether a lane was given its text."""
    position = call.node.call and call.node.call.position
    lanes = (peer.node.call for peer in operator.peers[call.search] if peer.kind == "retrieve" and peer.node.call)
    return any(position in argument.sources for lane in lanes for argument in lane.wiring.arguments)


def _is_letters(text: str) -> bool:
    return text.isascii() and all(len(line) <= 1 for line in text.split("\n"))


def rewrite_is_not_a_query(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if _text(each) is not None]
    asked = [each for each in among if (each.search.trace.query or "x").strip()]
    blank = [each for each in asked if _has_a_blank(each, operator)]
    if operator.often(blank, among, 0.04, 3):
        advice = "the model's reply was empty, or was split at blank lines; fall back to the user's query"
        # The code may fall back already.
        return Evidence(
            fault_if(any(_searched(each, operator) for each in blank)), blank, "returned a blank query", advice
        )
    letters = [each for each in asked if _is_letters(_text(each) or "") and len(each.search.trace.query or "") > 4]
    if operator.often(letters, among, 0.04, 3) and any(_searched(each, operator) for each in letters):
        advice = "a string is indexed or looped over as if it were a list of queries; parse the reply first"
        return Evidence("fault", letters, "returned single characters", advice, repr((_text(letters[0]) or "")[0]))
    marks = {each: found[0] for each in among if (found := _CHATTER.search(_text(each) or ""))}
    seen = [each for each in marks if not _CHATTER.search(each.search.trace.query or "")]
    if operator.often(seen, among, 0.04, 3):
        advice = "the lanes search for those words too; parse the query out of the reply, and check the prompt"
        certain = any(_searched(each, operator) for each in seen)
        return Evidence(
            fault_if(certain),
            seen,
            "returned a model's whole reply in place of a query",
            advice,
            f"it has {marks[seen[0]]!r}",
        )
    return None


def rewrite_is_constant(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if (_text(each) or "").strip()]
    alike = defaultdict(list)
    for each in among:
        alike[_text(each) or ""].append(each)
    text, seen = max(alike.items(), key=lambda item: distinct(item[1]), default=("", []))
    # Redaction makes different texts alike, and "nothing to add" is a fair answer if it is not searched for.
    if not operator.often(seen, among, 0.08, 5) or not unrelated_queries(seen) or text.startswith(("[", "hash:")):
        return None
    # A rewrite that picks a name or a category from a short list repeats all of its texts.
    repeated = [calls for calls in alike.values() if calls is not seen and distinct(calls) >= 3]
    if len(repeated) >= 3 and 2 * sum(map(len, repeated)) > len(among) - len(seen):
        return None
    advice = "it is a refusal, an error message or a template that was not filled in; check the prompt and the reply"
    certain = any(_searched(each, operator) for each in seen)
    return Evidence(
        fault_if(certain), seen, "returned the same text for different queries", advice, repr(shortened(text, 60))
    )


def rewrite_of_another_query(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if _text(each) and each.search.trace.query_intact]
    asked = [words_of(each.search.trace.query or "") for each in among]
    earlier = {}
    for at, each in enumerate(among):
        made = words_of(_text(each) or "")
        for before in range(at - 1, max(0, at - _RECENT) - 1, -1):
            own, theirs = asked[at] - asked[before], asked[before] - asked[at]
            if own and theirs and asked[before] <= made and len(own & made) <= len(own) / 10:
                earlier[each] = among[before]
                break
    if not operator.often(seen := list(earlier), among, 0.08, 5):
        return None
    # "Tell me more" is rightly rewritten to the question before it. It is not itself what the next rewrite returns.
    chained = sum(each in earlier for each in earlier.values()) > len(earlier) / 2
    advice = "look for state that searches share, or a reply that is read from the wrong turn of a conversation"
    did = "returned an earlier search's query in place of the current one"
    return Evidence(fault_if(chained), seen, did, advice, repr(shortened(_text(seen[0]) or "", 60)))


def query_is_constant(operator: Operator) -> Evidence | None:
    given = {}
    for each in operator.calls:
        arguments = each.node.call.wiring.arguments if each.node.call else ()
        query = next((argument for argument in arguments if argument.name in _QUERY_NAMES), None)
        # A text that is withheld still says whether it is that of the search before.
        if query and query.origin == "elsewhere" and (query.faithful or not query.fresh):
            given[each] = query.name, each.arguments.get(query.name)
    text, _ = commonest(value for _, value in given.values() if isinstance(value, str))
    seen = [each for each, (name, value) in given.items() if value == text or name not in each.arguments]
    if text is None or not operator.often(seen, operator.calls, 0.08, 5) or not unrelated_queries(seen):
        return None
    # A lane may fetch the same background for every search. A reranker has no such use.
    certain = operator.kind == "rerank" or bool(re.search(r"\{\w*\}", text))
    advice = "it gets a literal or an unfilled template; pass it the user's query"
    did = f"was given the same `{given[seen[0]][0]}` argument, whatever the user asked,"
    return Evidence(fault_if(certain), seen, did, advice, repr(shortened(text, 60)))


def rewrite_has_no_effect(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.node.call and each.node.error is None]
    echoed = [each for each in among if each.node.call and "echo" in each.node.call.wiring.flags]
    if len(echoed) == len(among) and distinct(echoed) >= 20:
        advice = "if it should have changed some queries, it may be switched off or swallow an error"
        return Evidence("notice", echoed, "returned the query unchanged", advice)
    marked = set(echoed)
    changed = [each for each in among if each not in marked and (_text(each) or "").strip()]
    seen = [each for each in changed if _is_passed_over(each, operator)]
    if not operator.often(seen, changed, 0.08, 5):
        return None
    advice = "unless the rewritten query has another use, pass it to the lanes"
    did = "changed the query, but every lane searched for the original"
    return Evidence(fault_if(operator.always(seen, changed)), seen, did, advice)


def _is_passed_over(call: SampledNode, operator: Operator) -> bool:
    """Whether nothing later was given its text, or anything unrecorded that may have been made of it."""
    own = call.node.call
    later = [peer.node.call for peer in operator.peers[call.search] if peer.node.call and peer is not call]
    later = [each for each in later if own and each.position > own.position]
    arguments = [argument for each in later for argument in each.wiring.arguments]
    unseen = (
        (each.origin == "output" and PIPELINE not in each.sources)
        or (each.origin == "elsewhere" and (each.value or '"')[0] in '"[{')
        for each in arguments
    )
    lanes = [each for each in later if each.kind == "retrieve"]
    asked = all(any(PIPELINE in argument.sources for argument in lane.wiring.arguments) for lane in lanes)
    return bool(lanes) and asked and not any(unseen)
