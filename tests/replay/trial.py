"""Holding every answer about one random program against the oracle."""

import importlib.util
import random
import sys
from collections import Counter

from ranktrace_evaluation.metrics import Judgments, Metric
from tests.replay import programs
from tests.replay.behaviours import DOCUMENTS
from tests.replay.oracle import Oracle
from tests.replay.recording import Recording, allows, rests_on

NAMES = "ndcg@3 ndcg ndcg(gain=exp)@5 recall@2 recall(rel=2) precision@3 precision mrr map map@3 hit_rate@1 judged@3"
METRICS = [Metric.parse(name) for name in NAMES.split()]
LIVE, AUDITED = 2, 3


def _judgments(rng):
    grades = {key: rng.choice([0, 1, 1, 2, 3]) for key in rng.sample(DOCUMENTS, rng.randint(1, 6))}
    aliases = {key: rng.choice(DOCUMENTS) for key in rng.sample(DOCUMENTS, rng.choice([0, 0, 3]))}
    return Judgments(grades, aliases, frozenset(rng.sample(DOCUMENTS, rng.choice([0, 0, 0, 1]))))


class Trial:
    """A case is one query of the program under one change."""

    def __init__(self, seed, folder):
        self.seed, self.counts, self.excused = seed, Counter(), []
        self.rng = random.Random(f"trial {seed}")
        self.program = programs.program(seed)
        self.path = folder / f"program_{seed}.py"

    def run(self):
        """Raises AssertionError, with the seed, the change and the source, at the first wrong answer."""
        self.path.write_text(self.program.source)
        spec = importlib.util.spec_from_file_location(self.path.stem, self.path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            self.record(module.search)
            self.replay()
        except Exception as error:
            raise AssertionError(f"Program {self.seed}: {error}\n\n{self.program.source}") from error
        finally:
            del sys.modules[spec.name]
        return self.counts

    def record(self, search):
        rng, queries, oracle = self.rng, self.program.queries, Oracle(self.program)
        self.recording = Recording(search, queries)
        self.before = {query: oracle.run(query) for query in queries}
        for query, truth in self.before.items():
            recorded = self.recording.rankings[query]
            assert recorded == truth.ranking, f"{query} is recorded as {recorded}, and returns {truth.ranking}"
        self.belied = set().union(*(truth.belied for truth in self.before.values()))
        self.edits = list(filter(self.recording.has_operators, self.program.changes))
        self.truths = {query: [oracle.run(query, *edit) for edit in self.edits] for query in queries}
        self.metrics, self.judgments = rng.sample(METRICS, 3), {query: _judgments(rng) for query in queries}
        self.counts.update({"programs": 1, "plain programs": self.program.plain, "belied rules": len(self.belied)})

    def replay(self):
        if not self.edits:
            return
        self.check("record", self.edits)
        # Only some changes run live, so that the rest are answered from what those showed.
        if self.rng.random() < 0.5:
            self.check("live", self.edits[:LIVE])
        else:
            for edit in self.edits[:LIVE]:
                self.recording.audit(edit, AUDITED)
        self.check("tested", self.edits)
        for query, place in self.excused[:1]:
            if self.recording.audit(self.edits[place], 1, query):
                answer = self.recording.answers(self.edits)[0][query][place]
                right = answer.label == "inferred" or self.right(answer, query, self.truths[query][place])
                assert right, f"an audit did not mend it: {self.about(answer, query, place)}"
        honest = {name for name, op in self.program.operators.items() if op.rule and not op.lies and op.form != "ready"}
        accused = honest & self.recording.discredited()
        assert not accused, f"the true rules of {accused} were withdrawn"

    def check(self, stage, edits):
        answers, drifted = self.recording.answers(edits, live=stage == "live")
        assert self.program.cached or not drifted, "an unchanged run is said to differ from its record"
        for query, row in answers.items():
            for place, answer in enumerate(row):
                truth = self.truths[query][place]
                right = self.right(answer, query, truth)
                self.counts[stage, answer.label] += 1
                if answer.label == "inferred":
                    self.counts[stage, "inferred and right" if right else "inferred and wrong"] += 1
                    continue
                changed = answer.label == "exact" and answer.ids != self.before[query].ranking
                self.counts[stage, "exact and changed"] += changed
                if not right:
                    excused = answer.label != "observed" and self.misled(answer, query, truth)
                    assert excused, f"{stage}: {self.about(answer, query, place)}"
                    self.counts[stage, "misled"] += 1
                    self.excused += [(query, place)] * (stage == "tested")

    def about(self, answer, query, place):
        return f"{query} with the change {self.edits[place]} gives {self.truths[query][place].ranking}, not {answer}"

    def right(self, answer, query, truth):
        if answer.outcome is None:
            return True
        # A search that raises counts as having found nothing.
        ranking = truth.ranking or []
        if answer.ids is not None:
            return answer.ids == ranking
        return allows(answer, self.before[query].ranking or [], ranking, self.metrics, self.judgments[query])

    def misled(self, answer, query, truth):
        """The only excuse: it rests on a false declaration that no trace contradicts, and that the change reached."""
        before = self.before[query].given
        reached = {name for name, given in truth.given.items() if given != before.get(name)}
        return any(rests_on(answer, name) for name in reached - self.belied)
