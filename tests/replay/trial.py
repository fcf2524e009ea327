"""Holding every answer about one random program against the oracle."""

import random
from collections import Counter

from ranktrace._lineage import Ranking
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.runner.target import Target
from ranktrace_replay import effects, partial_ranking
from ranktrace_replay.change import Change
from ranktrace_replay.live.engine import LiveEngine
from ranktrace_replay.offline.engine import replay_trace
from ranktrace_replay.pipeline_profile import Assumption, Facts, PipelineProfile
from ranktrace_replay.source import ReplayCase
from tests.replay import programs
from tests.replay.machines import Instrumented, oracle

NAMES = "ndcg@3 ndcg ndcg(gain=exp)@5 recall@2 recall(rel=2) precision@3 precision mrr map map@3 hit_rate@1 judged@3"
METRICS = [Metric.parse(name) for name in NAMES.split()]
CHANGES = 5


class Trial:
    """A case is one query of the program under one change."""

    def __init__(self, seed, session):
        self.seed, self.counts = seed, Counter()
        rng = random.Random(seed)
        self.program = program = programs.program(rng)
        self.edits = [programs.change(rng, program) for _ in range(CHANGES)]
        self.metrics = rng.sample(METRICS, 3)
        target, queries = Target.load(Instrumented(program).search), {q: Query(q, q) for q in program.queries}
        self.engine = LiveEngine(session, target, queries)
        self.cases = [
            ReplayCase(q, target.record(session, queries[q]), programs.judgments(rng), {}, []) for q in queries
        ]
        self.recorded = {query: oracle(program, query) for query in queries}
        self.profile = self.profiled()
        self.edits = [edit for edit in self.edits if Change.of(*edit).operators <= self.profile.calls]
        self.changes = [Change.of(*edit) for edit in self.edits]
        self.truths = {query: [oracle(program, query, *edit) for edit in self.edits] for query in queries}

    def profiled(self):
        profile = PipelineProfile()
        for case in self.cases:
            profile.add(case.trace, case.learned)
        return profile

    def run(self):
        facts = Facts(self.profile)
        self.offline(facts, "first")
        withdrawn = {}
        for case in self.cases:
            # Only some changes run live, so that the rest are answered from partial knowledge.
            seen = self.engine.observe(case, self.changes[:3], facts)
            assert seen.drift is None, (self.seed, case.id, "drift", seen.drift)
            for change, answer, truth in zip(self.changes, seen.answers, self.truths[case.id], strict=False):
                self.live(case, change, answer, truth)
            case.learned.extend(seen.findings.learned)
            withdrawn |= seen.findings.broken
        self.blameless(withdrawn)
        self.offline(Facts(self.profiled(), withdrawn), "learned")
        return self.counts

    def live(self, case, change, answer, truth):
        self.counts["live", answer.label] += 1
        if answer.label == "observed" and answer.outcome.ids != (truth.ranking or []):
            # A rule that ran in its operator's place is listed, and may be a lie.
            liars = {op.name for op in self.program.operators if op.lies}
            excused = any(Assumption("stand_in", name) in answer.assumes for name in liars)
            assert excused, (self.seed, case.id, "live", str(change), answer, truth.ranking)
            self.counts["live", "excused"] += 1

    def blameless(self, withdrawn):
        honest = {op.name for op in self.program.operators if not op.lies}
        accused = {name for kind, name, _ in withdrawn if kind == "rule"}
        assert not accused & honest, (self.seed, "", "accused", withdrawn)

    def offline(self, facts, stage):
        belied = {Assumption("rule", name) for record in self.recorded.values() for name in record.belied}
        for case in self.cases:
            for change, truth in zip(self.changes, self.truths[case.id], strict=True):
                answer = replay_trace(case.trace, change, facts, case.learned)
                self.counts[stage, answer.label] += 1
                self.counts[stage, "exact and changed"] += answer.label == "exact" and answer.outcome.ids != case.ids
                assert not answer.assumes & belied, (self.seed, case.id, "trusts a belied rule", str(change), answer)
                self.counts[stage, "beside a belied rule"] += bool(belied)
                if self.right(answer, case, truth):
                    continue
                about = (self.seed, case.id, stage, str(change), answer, truth.ranking)
                assert answer.assumes & self.broken(case, truth), about
                self.counts[stage, "excused"] += 1
                seen = self.engine.observe(case, [change], facts, audit=True)
                if truth.ranking is not None and seen.baseline is not None and seen.answers[0].outcome is None:
                    blocks = {op.name for op in self.program.operators if op.form == "block"}
                    reason = seen.answers[0].reason
                    changes_block = any(name.partition("#")[0] in blocks for name in change.operators)
                    assert changes_block or "cannot be given that value" in reason, ("refused", reason, *about)
                    self.counts[stage, "unauditable"] += 1
                    continue
                assert seen.findings.broken, ("not caught", *about)
                after = replay_trace(
                    case.trace, change, Facts(facts.profile, facts.withdrawn | seen.findings.broken), case.learned
                )
                assert self.right(after, case, truth), ("still wrong", *about, seen.findings.broken)

    def right(self, answer, case, truth):
        if answer.outcome is None:
            return True
        if truth.ranking is None:
            return isinstance(answer.outcome, Ranking) and not answer.outcome.ids
        if answer.label == "exact":
            return answer.outcome.ids == truth.ranking
        limits = effects.limits(answer, self.metrics, case.judgments)
        values = [metric.score(truth.ranking, case.judgments) for metric in self.metrics]
        moved = effects.overlap_limits(case.ids, answer.outcome, 3)
        limits += zip(moved[:2], moved[2:], strict=True)
        values += effects.overlap_limits(case.ids, Ranking(truth.ranking), 3)[:2]
        within = all(low - 1e-9 <= value <= high + 1e-9 for (low, high), value in zip(limits, values, strict=True))
        return within and partial_ranking.admits(answer.outcome, truth.ranking)

    def broken(self, case, truth):
        """The assumptions that really failed, and that no recorded search could have shown to be false."""
        before, records = self.recorded[case.id], self.recorded.items()
        shown = [record.altered - record.disguised for _, record in records]
        found = {Assumption("copy", *slot) for slot in (truth.altered | before.altered).difference(*shown)}
        seen_rescored = [record.altered | record.rescored for _, record in records]
        found |= {Assumption("copy", *slot) for slot in truth.rescored.difference(*seen_rescored)}
        if before.aliased or truth.overwritten.difference(*(record.overwritten for _, record in records)):
            found.add(Assumption("pure"))
        unseen = truth.choices.difference(*(record.choices for _, record in records if record.calls == before.calls))
        if unseen or truth.branches.difference(*(record.branches for _, record in records)):
            found.add(Assumption("branch"))
        for slot, value in truth.arguments.items():
            seen = {query: record.arguments[slot] for query, record in records if slot in record.arguments}
            steady = len(set(seen.values())) == 1 or all(query == given for query, given in seen.items())
            if steady and value != before.arguments.get(slot, value):
                found.add(Assumption("argument", *slot))
        if truth.running and before.rescored:
            # Untraced code took the scores off some candidates, and one now reaches an operator that raises at it.
            found.add(Assumption("rule", truth.running))
        for name, given in truth.inputs.items():
            if given != before.inputs.get(name):
                found.add(Assumption("rule", name.partition("#")[0]))
        return found
