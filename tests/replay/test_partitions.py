"""However the searches are shared out, and in whatever order the shares are merged, a replay is the same."""

import pickle
import random
import runpy
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import pytest

import ranktrace as rt
from ranktrace.internal import InputError, Session
from ranktrace_collector import Selection
from ranktrace_evaluation.metrics import Metric
from ranktrace_replay import passes, source, sums
from ranktrace_replay.change import Change
from ranktrace_replay.counterfactual import replay_traces
from ranktrace_replay.inference import fit
from ranktrace_replay.runner import ReplayOptions
from ranktrace_replay.source import TraceSource
from tests.replay import programs
from tests.replay.recording import MemoryStore
from tests.replay.toy import noise, ranked

SEARCHES, FIRST_BATCH, LATE = 36, 14, 25
METRICS = [Metric.parse("ndcg@5")]


@dataclass
class RandomWorkers:
    """In Ray's place. Any search may go to any partition, and any two shares may be merged next."""

    rng: random.Random
    workers = None

    def offline(self, step, ids):
        parts = [[] for _ in range(self.rng.randint(2, 9))]
        for placed in enumerate(step.traces.cases(ids)):
            self.rng.choice(parts).append(placed)
        shares = [pickle.loads(pickle.dumps(step.over(part))) for part in parts]
        while len(shares) > 1:
            self.rng.shuffle(shares)
            shares[0].merge(shares.pop())
        yield from shares


def replayed(traces, edit, seed=None):
    """In one partition, or at random. Gives the result and the profiles."""
    grades = {trace.id: {f"d{number % 9}": 1.0, "d3": 2.0} for number, trace in enumerate(traces) if number % 3}
    found, options = TraceSource(Selection(), MemoryStore(traces, grades), settle=False), ReplayOptions()
    if seed is not None:
        vars(options)["workers"] = RandomWorkers(random.Random(seed))
    result = replay_traces(found, Change.of(*edit), METRICS, None, options)
    return result, [(scope, each.profile, list(each.operators)) for scope, each in found.facts.items()]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "BATCH", FIRST_BATCH)
    monkeypatch.setattr(passes, "_AT_ONCE", 5)
    monkeypatch.setattr(fit, "SAMPLE", 10)


def is_late(query, of):
    return query.startswith(of) and int(query.split()[-1]) in (LATE, LATE + 6)


@rt.operator("retrieve", rule=rt.rules.Prefix())
def lane(query, k=12):
    return ranked({f"d{n}": noise(query, n) for n in range(20)}, 7 if is_late(query, "order") else k)


@rt.operator("select")
def inferred(query, hits, k=8):
    return hits[1 : k + 1] if is_late(query, "inferred") else hits[:k]


@rt.operator("select", rule=rt.rules.TopK(rt.arg("k")))
def declared(query, hits, k=6):
    return hits[1 : k + 1] if is_late(query, "declared") else hits[:k]


@rt.operator("select", rule=rt.rules.TopK(3))
def rare(hits):
    return hits[:3]


@rt.operator("rerank")
def rare_and_undeclared(hits):
    return sorted(hits, key=lambda hit: hit[1])


@rt.operator("filter")
def threshold(query, hits):
    floor = floor_for(query)
    return [hit for hit in hits if hit[1] > floor]


def floor_for(query):
    return 0.8 if is_late(query, "threshold") else 0.6


@rt.operator("rerank")
def zigzag(query, hits):
    # Each of the two late searches has an order of its own, for a length that no other has.
    return hits[::-1] if query.endswith(f" {LATE}") and len(hits) == 7 else hits[::2] + hits[1::2][::-1]


@rt.pipeline
def cuts(query):
    return declared(query, inferred(query, lane(query)))


@rt.pipeline
def branches(query):
    hits = declared(query, lane(query))
    if is_late(query, "branch"):
        return rare(hits)
    if is_late(query, "unruled"):
        return rare_and_undeclared(hits)
    return hits


@rt.pipeline
def filters(query):
    return threshold(query, lane(query))


@rt.pipeline
def reorders(query):
    return zigzag(query, lane(query))


@cache
def recorded(search, word):
    with Session() as session:
        return [session.record(search, [query := f"{word} {n}"], {}, query=query) for n in range(SEARCHES)]


CUT = ((), {"inferred.k": 4})
SHALLOWER = ((), {"lane.k": 5})
LATE_FINDS = {
    "nothing": (cuts, "usual", CUT),
    "an inferred rule is refuted": (cuts, "inferred", CUT),
    "a declared rule is broken": (cuts, "declared", ((), {"declared.k": 2})),
    "a new branch": (branches, "branch", (["rare"], {})),
    "a new branch with a rule to infer": (branches, "unruled", SHALLOWER),
    "a threshold is narrowed": (filters, "usual", SHALLOWER),
    "a threshold is refuted": (filters, "threshold", SHALLOWER),
    "two orders contradict each other": (reorders, "order", ((), {"lane.k": 7})),
}


@pytest.mark.parametrize("name", LATE_FINDS)
def test_what_a_late_search_shows_counts_for_all_in_any_partitioning(name, monkeypatch):
    search, word, edit = LATE_FINDS[name]
    traces = recorded(search, word)
    result, profiles = alone = replayed(traces, edit)
    for seed in range(3):
        assert replayed(traces, edit, seed) == alone, seed

    # Whatever is still inferred must fit every search, by a plain loop over them.
    [(_, profile, _)] = profiles
    for operator, found in profile.fits.items():
        calls = [(trace, call) for trace in traces for call in trace.calls if call.operator == operator]
        for trace, call in calls:
            example = fit.Example(call, rt.rules.argument_values(call.wiring.arguments), trace.parents)
            assert all(each.fitted(example) == each for each in (*found.explanations, *found.subsets))
    if word != "usual":
        assert profiles != replayed(traces[:LATE], SHALLOWER)[1]
    # With all the searches in the first batch, nothing is ever assumed.
    monkeypatch.setattr(source, "BATCH", SEARCHES + 1)
    assert replayed(traces, edit)[0] == result


def test_a_late_search_takes_away_what_the_first_batch_showed():
    def labels(n):
        return replayed(recorded(cuts, "declared")[:n], ((), {"declared.k": 2}), seed=0)[0].labels

    def is_a_cut(n):
        [(_, profile, _)] = replayed(recorded(cuts, "inferred")[:n], CUT, seed=0)[1]
        return any(each.main.is_cut for each in profile.fits["inferred"].explanations)

    assert (labels(LATE), labels(SEARCHES)) == ({"exact": LATE}, {"not_replayable": SEARCHES})
    assert (is_a_cut(LATE), is_a_cut(SEARCHES)) == (True, False)


@pytest.mark.parametrize("word", ["declared", "inferred"])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_search_that_arrives_after_the_others_were_checked_is_checked_too(word, seed):
    every, edit = recorded(cuts, word), ((), {f"{word}.k": 2})
    stored = every[:LATE]
    found, options = TraceSource(Selection(), MemoryStore(stored)), ReplayOptions()
    if seed is not None:
        vars(options)["workers"] = RandomWorkers(random.Random(seed))
    stored += every[LATE:]
    result = replay_traces(found, Change.of(*edit), METRICS, None, options)
    assert result == replay_traces(TraceSource(Selection(), MemoryStore(every)), Change.of(*edit), METRICS)


@pytest.mark.parametrize("seed", range(1, 200, 25))
def test_random_programs_are_replayed_alike_in_any_partitioning(seed, tmp_path, monkeypatch):
    program = programs.program(seed)
    (path := tmp_path / "program.py").write_text(program.source)
    search = runpy.run_path(str(path))["search"]
    monkeypatch.setattr(source, "BATCH", 3)
    traces = recorded.__wrapped__(search, "q")[:16]
    compared = 0
    for number, edit in enumerate(program.changes):
        try:
            alone = replayed(traces, edit)
        except InputError:  # It names an operator that none of these searches called.
            continue
        assert replayed(traces, edit, number) == alone
        if (compared := compared + 1) == 2:
            break
    assert compared


def test_sums_are_exact_in_any_order(monkeypatch):
    monkeypatch.setattr(sums, "_MOST_TERMS", 7)
    rng = random.Random(0)
    terms = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 20) for _ in range(200)]
    terms += [-term for term in terms if abs(term) > 1]
    for _ in range(5):
        rng.shuffle(terms)
        whole, *parts = (sums.Sums(1) for _ in range(5))
        for term in terms:
            rng.choice(parts).add([term])
        for part in parts:
            whole.merge(part)
        assert whole.totals == [float(sum(map(Fraction, terms)))]


def test_a_tally_that_overflows_has_true_counts_of_the_same_texts_in_any_order(monkeypatch):
    monkeypatch.setattr(sums, "_MOST_TEXTS", 3)
    rng = random.Random(0)
    placed = list(enumerate("zcbayxwvutscbbarqponm"))
    for _ in range(20):
        rng.shuffle(placed)
        whole, other = sums.Tally(), sums.Tally()
        for place, text in placed:
            rng.choice([whole, other]).add(text, place)
        whole.merge(other)
        assert whole.most_common() == [("b", 3), ("c", 2), ("a", 2)]
