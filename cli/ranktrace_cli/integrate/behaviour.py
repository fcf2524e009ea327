"""What each function did in the watched searches: which of its lists were candidates, and what it did to them.

Words, token ids and a sparse vector's weights can all be read as a list of ids. A list holds candidates only if it
flows on to the search's result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ranktrace.internal import Ranking
from ranktrace_cli.integrate.probe import Answer, WatchedCall, WatchedList


@dataclass
class Behaviour:
    callees: list[str] = field(default_factory=list)
    below: set[str] = field(default_factory=set)
    """All that ran inside it. A method that two lanes inherit may call something else for each."""
    takes_text: bool = False
    takes_batch: bool = False
    returns: str = "nothing"
    replies: bool = False
    given: tuple[int, ...] = ()
    """The lengths of the candidate lists that it took."""
    returned: int | None = None
    """None if it returned no list of candidates."""
    place: str = ""
    kind: str | None = None
    """What it did to them. None if it left them as they were."""
    converts: bool = False
    """It returned them in another form than it was given."""
    by_position: bool = False
    """It answered with positions in its input, or with a score for each."""
    empty: bool = False
    """It only ever returned an empty list, which shows nothing."""
    lane: bool = False
    """What it returned was fused with another list."""
    reached: bool = False
    """Its candidates were seen to flow on to the result. They cannot be if that is an answer in words."""
    stray: bool = False
    """It returned a ranking that went nowhere, as a lane does whose hits were all cut."""
    blind: bool = True
    """No candidates could be read in any search in which it ran."""

    @property
    def account(self) -> str:
        taken = f"took {'+'.join(map(str, self.given))} and " if self.given else ""
        return f"when watched it {taken}returned {'text' if self.returned is None else f'{self.returned} candidates'}"


def behaviours(searches: Sequence[Sequence[WatchedCall]]) -> dict[str, Behaviour]:
    found = {call.function: Behaviour() for calls in searches for call in calls}
    for calls in searches:
        _add_search([*_with_ids(calls)], found)
    return found


def _with_ids(calls: Sequence[WatchedCall]) -> Iterator[WatchedCall]:
    """The calls, as if each reranker that answers by position or by score had named the candidates."""
    resolved: dict[Answer, WatchedList] = {}
    rankings: list[WatchedList] = []
    for call in calls:
        answer = call.answer
        if answer and answer in resolved:
            call = replace(call, outputs=[resolved[answer]], answer=None)
        elif answer and (source := _answered_about(call, answer, rankings)):
            ids = source.ranking.ids
            resolved[answer] = WatchedList(Ranking([ids[at] for at in answer.positions]), "positions:")
            call = replace(call, inputs=[source], outputs=[resolved[answer]])
        else:
            call = replace(call, answer=None)
        rankings += filter(_is_ranking, call.outputs)
        yield call


def _answered_about(call: WatchedCall, answer: Answer, rankings: Sequence[WatchedList]) -> WatchedList | None:
    """The hits that it was given; or, if it was given only texts, the latest hits."""
    known = {id for each in rankings for id in each.ranking.ids}
    given = [each for each in call.inputs if len(each.ranking.ids) == answer.size and " " not in each.ranking.ids[0]]
    if given:
        return given[0] if known.issuperset(given[0].ranking.ids) else None
    return rankings[-1] if rankings and len(rankings[-1].ranking.ids) >= answer.size else None


def _add_search(calls: Sequence[WatchedCall], found: dict[str, Behaviour]) -> None:
    flow = _Flow(calls, _result(calls))
    # The result may be an answer, or the hits' texts. The last ranking before it is then the best evidence.
    reached = any(flow.output(call) for call in calls if call.callers) or any(map(_is_ranking, _result(calls)))
    if not reached:
        rankings = [each for call in calls for each in call.outputs if _is_ranking(each)]
        flow = _Flow(calls, rankings[-1:] or _result(calls))
    made: dict[str, float | None] = {}
    makers: list[tuple[Behaviour, list[str]]] = []
    for call in calls:
        behaviour, output = found[call.function], flow.output(call)
        for caller in filter(found.__contains__, call.callers):
            found[caller].below.add(call.function)
            if caller == call.callers[-1] and call.function not in found[caller].callees:
                found[caller].callees.append(call.function)
        behaviour.replies |= call.replies
        behaviour.takes_text |= call.takes_text
        behaviour.takes_batch |= call.takes_batch
        behaviour.blind &= not flow.ids
        if call.returns != "nothing":
            behaviour.returns = "other" if call.outputs and call.returns == "objects" else call.returns
        # A list whose members no earlier step had returned is a corpus or an allow-list.
        earlier = {id for _, ids in makers[: call.after] for id in ids}
        inputs = [each.ranking for each in flow.inputs(call) if earlier.issuperset(each.ranking.ids)]
        if output and (inputs or call.asked or made.keys() >= set(output.ranking.ids)):
            if behaviour.kind is None:
                behaviour.given = tuple(len(each.ids) for each in inputs)
                behaviour.returned, behaviour.place = len(output.ranking.ids), output.place
                behaviour.converts = all(each.shape != output.shape for each in flow.inputs(call))
                behaviour.kind = _kind(inputs, output.ranking, made) if inputs or call.asked else None
            if call.answer:
                behaviour.kind, behaviour.by_position = "rerank", True
            behaviour.reached |= reached
            for maker, ids in makers if len(inputs) > 1 else ():
                maker.lane |= any(ids == each.ids for each in inputs)
            made |= zip(output.ranking.ids, output.ranking.scores or map(made.get, output.ranking.ids), strict=True)
            makers.append((behaviour, output.ranking.ids))
        else:
            makers.append((behaviour, []))
            if behaviour.returned is None and inputs:
                behaviour.given = tuple(len(each.ids) for each in inputs)
            behaviour.stray |= call.asked and any(
                _is_ranking(each) and not flow.is_query(each) for each in call.outputs
            )
        empty = any(not each.ranking.ids for each in call.outputs)
        behaviour.empty = behaviour.returned is None and (behaviour.empty or empty)


def _result(calls: Sequence[WatchedCall]) -> list[WatchedList]:
    lists = [each for call in calls if not call.callers for each in call.outputs if not each.echoes_query]
    # A response may hold facets or suggestions beside its hits.
    return [*filter(_is_ranking, lists)] or lists


def _is_ranking(listed: WatchedList) -> bool:
    """Whether it looks like hits by itself: its scores are in order, or its items are records with ids."""
    ids, scores = listed.ranking.ids, [score for score in listed.ranking.scores or () if score is not None]
    if not ids or listed.echoes_query:
        return False
    return _is_records(listed) or (bool(scores) and sorted(scores) in (scores, scores[::-1]))


def _is_records(listed: WatchedList) -> bool:
    if listed.shape.startswith("map") or listed.shape.endswith((":id", " id")):
        return False
    # Any dict with a `text` can be read, a chat message or a parsed clause too.
    return bool(listed.ranking.scores) or not (listed.shape.endswith("dict") and listed.ranking.ids[0][:5] == "text:")


class _Flow:
    """The lists of one search that flow on to its result, found by going back from there."""

    def __init__(self, calls: Sequence[WatchedCall], result: Iterable[WatchedList]) -> None:
        self.ids: set[str] = set()
        self._lists: list[Ranking] = []
        self._queries: list[Ranking] = []
        self._outputs: dict[WatchedCall, WatchedList] = {}
        self._inputs: dict[WatchedCall, list[WatchedList]] = {}
        self._add(result)
        for call in reversed(calls):
            given = [each for each in call.inputs if each.ranking.ids and not each.echoes_query]
            if output := next(filter(self._flows_on, call.outputs), None):
                self._outputs[call] = output
                self._inputs[call] = _sources(given, output.ranking)
                self._queries += (each.ranking for each in given if each not in self._inputs[call])
                self._add([output, *self._inputs[call]])
            else:
                self._inputs[call] = [*filter(self._flows_on, given)]
                self._add(self._inputs[call])

    def output(self, call: WatchedCall) -> WatchedList | None:
        return self._outputs.get(call)

    def inputs(self, call: WatchedCall) -> list[WatchedList]:
        return self._inputs[call]

    def is_query(self, listed: WatchedList) -> bool:
        """Whether a step was given it, and returned candidates that did not come from it."""
        return listed.ranking in self._queries and listed.ranking not in self._lists

    def _add(self, lists: Iterable[WatchedList]) -> None:
        for each in lists:
            if each.ranking.ids and each.ranking not in self._lists:
                self._lists.append(each.ranking)
                self.ids.update(each.ranking.ids)

    def _flows_on(self, listed: WatchedList) -> bool:
        if listed.echoes_query or self.is_query(listed):
            return False
        return any(_feeds(listed, later) for later in self._lists)


def _sources(given: Sequence[WatchedList], output: Ranking) -> list[WatchedList]:
    """The lists from which a step made its output. A lane is one even if none of its hits survived the fusion."""
    sure = [each for each in given if _feeds(each, output) or (_is_records(each) and each.ranking.scores)]
    shapes = {each.shape for each in sure if each.ranking.scores or not _are_numbers(each.ranking)}
    return [each for each in given if each in sure or each.shape in shapes]


def _feeds(listed: WatchedList, later: Ranking) -> bool:
    earlier = listed.ranking
    if keeps_scores(earlier, later):
        return True
    shared = len(set(earlier.ids).intersection(later.ids))
    if not shared or _is_records(listed) or not _are_numbers(earlier):
        return bool(shared)
    # A token's number may be a document's too.
    if not earlier.scores and later.scores:
        return shared == len(set(later.ids))
    return _is_ranking(listed) or shared * 2 > min(len(earlier.ids), len(later.ids))


def keeps_scores(earlier: Ranking, later: Ranking) -> bool:
    """Scores outlast ids where row numbers become documents, or chunks their parents. Round ones recur by chance."""
    scores = {score for score in later.scores or () if score and score != round(score, 3)}
    return len(scores.intersection(earlier.scores or ())) * 2 > len(scores)


def _are_numbers(ranking: Ranking) -> bool:
    return all(map(str.isdigit, ranking.ids))


def _kind(inputs: Sequence[Ranking], after: Ranking, latest: dict[str, float | None]) -> str | None:
    if len(inputs) != 1:
        return "fuse" if inputs else "retrieve"
    before = inputs[0]
    if not set(after.ids) <= set(before.ids):
        return "expand"
    # A step that is given bare ids may only put back the scores that they had.
    scores = dict(zip(before.ids, before.scores, strict=True)) if before.scores else latest
    rest = iter(before.ids)
    rescored = any(scores.get(id) != score for id, score in zip(after.ids, after.scores or (), strict=False))
    if rescored or not all(id in rest for id in after.ids):
        return "rerank"
    if after.ids == before.ids:
        return None
    return "select" if after.ids == before.ids[: len(after.ids)] else "filter"
