"""What sets the calls with an oddity apart from an operator's others. If something does, the code may go by it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from ranktrace_evaluation.diagnosis.graph import known_scores
from ranktrace_evaluation.findings.model import SampledSearch
from ranktrace_evaluation.findings.onset import onset
from ranktrace_evaluation.findings.operators import SampledNode, distinct, words_of
from ranktrace_evaluation.findings.two_sample import rank_sum
from ranktrace_evaluation.formats import shortened

LONG = "the query was long"
"""The one condition that is no excuse: code seldom asks for it, and models and parsers have limits."""
_FEWEST = 5
_APART = 0.8
"""The chance that a measure orders one call of each kind the same way."""
_Z = 2.6
"""Of a rank sum. It decides only among a handful of calls, where doubt is enough to hold back."""
_SYMBOL = re.compile(r"[^A-Za-z0-9\s]")
_MOST_SYMBOLS = 5

_Measure = tuple[Sequence[float], str, str | None]
"""Its value in each call, and the condition if it is high in those with the oddity, and if it is low."""


def argument(seen: Sequence[SampledNode], calls: Sequence[SampledNode]) -> str:
    """A switch, such as `sort='date'`, that had one value in these calls and never in the others."""
    marked = set(seen)
    others = [each for each in calls if each not in marked]
    switches = {
        name: value for name, value in seen[0].settings.items() if type(value) not in (int, float) or value in (0, 1)
    }
    for name, value in switches.items() if len(others) >= _FEWEST else ():
        # Those with too few candidates to show anything are among the others.
        elsewhere = sum(each.settings.get(name) == value for each in others)
        chance = ((len(seen) + elsewhere) / (len(seen) + len(others))) ** len(seen)
        if elsewhere <= len(seen) / 2 and chance < 0.05 and all(each.settings.get(name) == value for each in seen):
            return f"{name}={shortened(repr(value), 40)}"
    return ""


def kind_of_input(seen: Sequence[SampledNode], calls: Sequence[SampledNode]) -> str:
    """A kind of query or of input list that these calls had, as where misspelt words match nothing."""
    odd = set(seen)
    calls = list({each.query: each for each in calls}.values())
    marked = np.array([each in odd for each in calls])
    if (~marked).sum() < _FEWEST or not marked.any():
        return ""
    for measured, high, low in (*_of_queries(calls, marked.tolist()), *_of_lists(calls)):
        values = np.array(measured, float)
        z, ahead = rank_sum(values[~marked], values[marked])
        if abs(z) >= _Z and max(ahead, 1 - ahead) >= _APART and (condition := high if z > 0 else low):
            return condition
    return ""


def is_new(seen: Sequence[SampledNode], calls: Sequence[SampledNode]) -> bool:
    """Whether the same queries, or those with the same symbol, were free of it before some version or time."""
    odd = set(seen)
    both = {each.query for each in seen} & {each.query for each in calls if each not in odd}
    texts = {each.search.trace.query or "" for each in seen}
    symbols = Counter(symbol for text in sorted(texts) for symbol in dict.fromkeys(_SYMBOL.findall(text)))
    groups = [[each for each in calls if each.query in both]]
    for symbol, _ in symbols.most_common(_MOST_SYMBOLS):
        groups.append([each for each in calls if symbol in (each.search.trace.query or "")])
    return any(_began([each for each in alike if each in odd], alike) for alike in groups)


def _began(seen: Sequence[SampledNode], alike: Sequence[SampledNode]) -> bool:
    """Whether it has a start, and most of these calls had it from then on."""
    if distinct(seen) < _FEWEST - 1:
        return False
    showing, first = {each.search for each in seen}, dict[object, SampledSearch]()
    # A query that is asked again and again, with the same outcome, is evidence only once.
    for each in alike:
        first.setdefault((each.query, each.search in showing, *each.search.revisions.items()), each.search)
    searches = list(dict.fromkeys(first.values()))
    showing.intersection_update(searches)
    began = onset(searches, showing)
    if began.since_ms is None:
        return False
    during = [
        each in showing
        for each in searches
        if began.since_ms <= each.time_ms <= (began.until_ms or each.time_ms)
        if each.revisions.get(began.revision or "") == began.version
    ]
    return sum(during) > 0.8 * len(during)


def _of_queries(calls: Sequence[SampledNode], marked: Sequence[bool]) -> Iterator[_Measure]:
    texts = [each.search.trace.query or "" for each in calls]
    words = list(map(words_of, texts))
    uses = Counter(word for each in words for word in each)
    odd_uses = Counter(word for each, odd in zip(words, marked, strict=True) if odd for word in each)
    usual = fmean(marked)
    yield list(map(len, texts)), LONG, "the query was short"
    known = [fmean([uses[word] > 1 for word in each] or [0]) for each in words]
    yield known, "the query had only common words", "the query had rare or misspelt words"
    for pattern, what in (
        (r"\d|\B[A-Z]", "numbers or acronyms"),
        (r"[^\w\s.,?]", "punctuation or symbols"),
        (r"[^\0-\x7f]", "non-ASCII letters"),
    ):
        yield [bool(re.search(pattern, text)) for text in texts], f"the query had {what}", f"the query had no {what}"
    # Each query is judged by the others that have its words, so chance gives no high value.
    alike = [
        sum((odd_uses[word] - odd - usual * (uses[word] - 1)) / uses[word] for word in each)
        for each, odd in zip(words, marked, strict=True)
    ]
    yield alike, "the query had certain words", None


def _of_lists(calls: Sequence[SampledNode]) -> Iterator[_Measure]:
    lists = [known_scores(each.lanes[0][1]) if len(each.lanes) == 1 else [] for each in calls]
    heads = [(scores[0], scores[1]) if len(scores) > 1 else (0.0, 0.0) for scores in lists]
    yield [first for first, _ in heads], "its first candidate's score was high", "its first candidate's score was low"
    leads = [abs(first - second) / (abs(first) or 1) for first, second in heads]
    yield leads, "its first candidate led by far", "its first two candidates were close"
