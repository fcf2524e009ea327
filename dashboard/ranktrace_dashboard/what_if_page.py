"""What-ifs that the record can answer, and what live replays have stored. No user's code runs here."""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial

from pydantic import BaseModel, Field

from ranktrace import rules
from ranktrace.internal import InputError
from ranktrace_collector import time_ms
from ranktrace_collector.queries import learned_revision, time_after
from ranktrace_dashboard.forms import field
from ranktrace_dashboard.render import moment
from ranktrace_dashboard.stores import JudgedTrace, RequestStores
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.run_notes import names_callable, read_note
from ranktrace_evaluation.runs import need_labels
from ranktrace_evaluation.sections import Section
from ranktrace_replay import report, stored
from ranktrace_replay.change import Change, fusion_spelling, parse_settings
from ranktrace_replay.counterfactual import replay_traces, validate
from ranktrace_replay.live_results import rescored, tried_live
from ranktrace_replay.results import Attribution, QueryReplay, Replay, Suggestion, Suggestions
from ranktrace_replay.source import TraceSource, Traffic

NEIGHBOURS = 200
"""The production searches around a trace that serve as evidence of how its pipeline behaves."""
_ISO = "%Y-%m-%dT%H:%M:%S.%f+00:00"
_QUOTED = re.compile(r"`ranktrace (?P<verb>replay|attribute) (?:\S+ )??(?P<options>--[^`]*)`")


class Question(BaseModel):
    run: str | None = Field(None, description="Replay all of this run's queries.")
    trace: str | None = Field(None, description="Or replay this search alone.")
    db: str | None = Field(None, description="The trace's store, by name. By default, the first that has it.")
    without: list[str] = Field([], description="Operators to remove.")
    set: list[str] = Field([], description="New values, each as `OPERATOR.PARAMETER=VALUE`.")
    metric: str | None = Field(None, description="By default, the run's first.")

    @property
    def change(self) -> Change:
        try:
            return Change.of(self.without, parse_settings(self.set))
        except RecursionError:
            raise InputError("A value is nested too deeply. Give a number, text, or a list of them.") from None


@dataclass(frozen=True)
class OperatorControl:
    name: str
    kind: str
    required: bool
    parameters: Mapping[str, str]
    """Each with the first value recorded, as JSON. A fusion has its `rule` too."""


class WhatIf:
    """A run, or one search of a run or of production, ready to be replayed."""

    def __init__(self, stores: RequestStores, question: Question) -> None:
        if (question.run is None) == (question.trace is None):
            raise InputError("Say what to replay: either a run or a trace.")
        self._shared = stores.shared
        self.search = search = None if question.trace is None else stores.search(question.trace, question.db)
        if search:
            self.source, self.store, self.run = search.source, search.store, search.run
            self.selected = search.run.id if search.run else _around(search)
        else:
            found = stores.run(str(question.run))
            self.source, self.store, self.run = found.source, found.store, found.record
            self.selected = found.record.id
        self._key = self.source.name, self.selected, learned_revision(self.store)
        # The profiles are kept, but the store that they were made from may since have been closed.
        self.traces = copy.copy(self._shared.subjects.get(self._key, lambda: TraceSource(self.selected, self.store)))
        self.traces.db = self.store
        with field("metric"):
            self.metric = Metric.parse(question.metric) if question.metric else self.traces.metrics[0]
            if self.run and self.metric != self.traces.metrics[0]:
                need_labels(self.run, str(self.metric))
        # Each part is checked as it is added, so that a refusal names the one at fault.
        checked = Question.model_construct(without=[], set=[])
        for name, texts in (("without", dict.fromkeys(question.without)), ("set", question.set)):
            for text in texts:
                getattr(checked, name).append(text)
                with field(name, text):
                    validate(checked.change, self.traces)
        self.change = checked.change

    @property
    def case(self) -> str | None:
        if self.search is None:
            return None
        return self.search.query.id if self.run else self.search.trace.id

    def offline(self) -> Replay:
        def replay() -> Replay:
            return replay_traces(self.traces, self.change, (self.metric,), None if self.case is None else [self.case])

        return replay() if self.search else self._shared.replays.get((self._key, self.change, self.metric), replay)

    @cached_property
    def live_replays(self) -> list[Replay]:
        """The run's, newest first, and those that drifted last."""
        return sorted(self._read(Replay), key=stored.drifted)

    @cached_property
    def attributions(self) -> list[Attribution]:
        return self._read(Attribution)

    @cached_property
    def suggestions(self) -> list[Suggestions]:
        return self._read(Suggestions)

    def replayed_live(self, change: Change | Suggestion) -> Replay | None:
        """The strongest live replay of this very change. Among equals, one with this page's metric."""
        return stored.strongest(sorted(self._live_replays_of(change), key=lambda each: each.metric != str(self.metric)))

    def _live_replays_of(self, change: Change | Suggestion) -> list[Replay]:
        wanted = Change.of(change.without, change.set) if isinstance(change, Suggestion) else change
        return [each for each in self.live_replays if Change.of(each.without, each.set) == wanted]

    def observed(self, offline: Replay) -> Replay | None:
        """The strongest of what live runs have stored about the change. Only one that drifted has another metric."""
        live = self.replayed_live(self.change)
        if live is None or stored.drifted(live):
            others = () if self.search else tried_live(offline, [*self.attributions, *self.suggestions])
            return stored.strongest(filter(None, (live, *others)))
        if live.metric == str(self.metric):
            return live
        again = partial(rescored, live, self.traces, self.metric, None if self.case is None else [self.case])
        rankings = hash(tuple(tuple(query.ranking or ()) for query in live.queries))
        key = self._key, self.change, self.metric, live.summary, rankings
        return again() if self.search else self._shared.replays.get(key, again)

    def wants_live(self, shown: Replay) -> bool:
        """Whether a live replay would add to what is shown. Once one is stored, running it again would not."""
        removed = {name.partition("#")[0] for name in self.change.without}
        # Where nothing can stand in for an operator, the code must be changed first, and the reason says how.
        if any(isinstance(facts.removals.get(name), str) for facts in self.traces.facts.values() for name in removed):
            return False
        replays = self._live_replays_of(self.change)
        # One that ended at its generator would end there under any metric.
        alike = [each for each in replays if each.metric == str(self.metric) or "inferred" in each.labels]
        if any(not stored.drifted(each) for each in alike):
            return False
        if self.search:
            answer = self.answer(shown)
            return answer is None or answer.label not in ("exact", "observed")
        if shown.live:
            return shown.n < self.traces.size or (bool(shown.queries) and "not_replayable" in shown.labels)
        # Limits that coincide settle the metric, though some rankings stay unknown.
        return "inferred" in shown.labels or (shown.delta is None and set(shown.labels) != {"exact"})

    def headline(self, offline: Replay, live: Replay | None) -> Replay:
        """The stronger of the two, and so never one that drifted."""
        if live is None:
            return offline
        answer = self.answer(live)
        rival = replace(live, labels={answer.label: 1}) if answer else live
        return live if stored.strength(rival) > stored.strength(offline) else offline

    def answer(self, shown: Replay) -> QueryReplay | None:
        """This search's. A stored live replay is of the whole run."""
        return next((query for query in shown.queries if query.query_id == self.case), None)

    def summary(self, shown: Replay) -> str:
        if self.search is None or (answer := self.answer(shown)) is None:
            return shown.summary
        return report.query_summary(self.change, answer, shown.metric, self.search.query.ids, self.search.k)

    def reasons(self, shown: Replay) -> Mapping[str, int]:
        if self.search is None or (answer := self.answer(shown)) is None:
            return report.reasons_beside_assumptions(shown.reasons)
        return report.reasons_beside_assumptions({answer.reason: 1} if answer.reason else {})

    def evidence(self, shown: Replay) -> list[Section]:
        nearby = (
            () if self.run else (f"Rules and arguments were checked on up to {NEIGHBOURS} searches around this one.",)
        )
        assumes = shown.assumes and shown.assumes + nearby
        return [section for section in report.evidence_sections(shown.live, shown.hints, assumes) if section.has_body]

    def strongest(self, results: list[stored.A]) -> stored.A | None:
        """For this page's metric if there is one, and else for another."""
        return stored.strongest_for(results, str(self.metric))

    def wants_live_attribution(self, shown: Attribution) -> bool:
        tried = any(each.live and not stored.drifted(each) for each in self.attributions if each.metric == shown.metric)
        unknown = any(each.label == "bounded" and each.delta is None for each in shown.operators)
        return not tried and bool(shown.condition or unknown)

    def _read(self, shape: type[stored.A]) -> list[stored.A]:
        return stored.read(self.store, self.run.id, shape) if self.run else []

    def controls(self) -> list[OperatorControl]:
        controls = []
        for name, record in self.traces.operators().items():
            values = {key: value for key, value in record.arguments.items() if value is not None}
            if rule := self.traces.rule(name):
                fixed = rules.parameters(rule).items()
                behind = rules.arguments_of(rule)
                values |= {key: json.dumps(v) for key, v in fixed if key not in behind and key not in values}
            if record.kind == "fuse":
                values["rule"] = _method(rule, values)
            controls.append(OperatorControl(name, record.kind, "required" in record.flags, values))
        return controls


class Commands:
    """The commands that the page prints, each with all that it needs to run as printed."""

    def __init__(self, asked: WhatIf, pipeline: str | None) -> None:
        """`pipeline` is what the user gave as `MODULE:CALLABLE`. A store is never trusted to name code."""
        self._asked = asked
        with field("callable"):
            self._code = ["--callable", str(CallableRef.parse(pipeline.strip()))] if pipeline else []
        self.needs_callable = not (asked.run and names_callable(read_note(asked.run)))

    def replay(self, change: Change | Suggestion) -> str | None:
        change = change if isinstance(change, Change) else Change.of(change.without, change.set)
        return self.live("replay", *change.flags, "--live")

    def live(self, verb: str, *more: str, metric: str | None = None) -> str | None:
        """One that runs the pipeline. None until that has been named."""
        if self.needs_callable and not self._code:
            return None
        return self.offline(verb, *more, *self._code, metric=metric)

    def within(self, text: str, metric: str | None = None) -> str:
        """A result's words quote commands, but know neither the store nor the pipeline. This completes them."""

        def completed(quoted: re.Match[str]) -> str:
            command = self.live(quoted["verb"], metric=metric)
            return f"`{command} {quoted['options']}`" if command else f"`{quoted['options']}`"

        return _QUOTED.sub(completed, text)

    def offline(self, verb: str, *more: str, metric: str | None = None) -> str:
        asked = self._asked
        if isinstance(selected := asked.selected, Traffic):
            until = moment(selected.until.timestamp() * 1000 if selected.until else None, _ISO)
            chosen = {"service": selected.service, "pipeline": selected.pipeline, "until": until, "limit": NEIGHBOURS}
            words: list[object] = [word for name, value in chosen.items() for word in (f"--{name}", value)]
        else:
            words = [selected]
        # Only the replay of a whole run is stored, to be shown here afterwards.
        words += ["--query", asked.case] if verb == "replay" and not asked.run else []
        if (metric := metric or str(asked.metric)) != str(asked.traces.metrics[0]):
            words += ["--metric", metric]
        return asked.source.command(verb, *words, *more)


def _method(rule: rules.Rule | None, arguments: Mapping[str, str]) -> str:
    """A fusion's own, as `--set` spells it. Where that cannot be, the form of a spelling."""
    with contextlib.suppress(ValueError):
        if rule is not None:
            return fusion_spelling(rules.resolve(rule, {key: json.loads(text) for key, text in arguments.items()}))
    return "METHOD:WEIGHTS"


def moved(result: Replay) -> list[QueryReplay]:
    """The queries whose metric changes or may change, those that certainly move furthest first."""
    changing = [query for query in result.queries if query.after is None or query.after != query.before]
    return sorted(changing, key=lambda q: 0 if q.after is None or q.before is None else -abs(q.after - q.before))


def as_parameters(result: Replay | Suggestion) -> dict[str, list[str]]:
    """A result's change, as a `Question` gives it."""
    return {"without": list(result.without), "set": [f"{name}={json.dumps(v)}" for name, v in result.set.items()]}


def _around(search: JudgedTrace) -> str | Traffic:
    trace = search.trace
    if trace.run is not None:
        raise InputError("This trace's run is unfinished or was abandoned, so it cannot be replayed.")
    until = time_after(search.store, trace.service, trace.pipeline, time_ms(trace.id), NEIGHBOURS // 2)
    try:
        ending = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=until)
    except OverflowError:
        raise InputError("This trace is dated after the year 9999. Replay it with `ranktrace replay`.") from None
    return Traffic(service=trace.service, pipeline=trace.pipeline, until=ending, limit=NEIGHBOURS)
