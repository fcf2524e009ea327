"""Running the real code again with a change, through `evaluate` and `replay`."""

import asyncio
import itertools
import json
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import ranktrace as rt
from ranktrace_evaluation import InputError
from ranktrace_evaluation.runner import target
from ranktrace_replay import Code, attribute, replay
from tests.replay.shop import (
    QUALITY,
    answers,
    fuse,
    hits,
    keep,
    lane,
    left,
    letters,
    record,
    refusal,
    rerank,
    right,
    top,
)
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401


def observed(*without, **options):
    ((label, ranking),) = answers(*without, live=True, **options)
    assert label == "observed", ranking
    return ranking


def test_async_operators_gathered():
    @rt.operator("retrieve")
    async def slow(query, k=4):
        await asyncio.sleep(0.001)
        return hits("abcd")[:k]

    @rt.operator("retrieve")
    async def quick(query):
        return hits("efa")

    @rt.operator("filter")
    async def later(candidates):
        return candidates[1:]

    async def search(query):
        return await later(fuse(*await asyncio.gather(slow(query), quick(query))))

    record(search)
    assert (observed("slow"), observed("later"), observed(set={"slow.k": 1})) == ("fa", "aebfcd", "ef")


def test_generator_operators():
    @rt.operator("retrieve")
    def stream(query):
        yield from hits("abcd")

    @rt.operator("filter")
    def odd(candidates):
        yield from itertools.islice(candidates, 0, None, 2)

    record(lambda query: top(odd(stream(query))))
    assert (observed("odd"), observed("stream"), observed(set={"top.k": 1})) == ("abc", "", "a")


def test_async_generator_operators():
    @rt.operator("retrieve")
    async def stream(query):
        for hit in hits("abcd"):
            yield hit

    @rt.operator("filter")
    async def late(candidates):
        async for hit in candidates:
            if hit["id"] > "b":
                yield hit

    async def search(query):
        return top([hit async for hit in late(stream(query))])

    record(search)
    assert (observed("late"), observed("stream"), observed(set={"top.k": 1})) == ("abc", "", "c")


def test_lanes_in_a_thread_pool():
    def search(query):
        with ThreadPoolExecutor(2) as pool:
            return fuse(*pool.map(lambda each: each(query), (left, right)))

    record(search)
    assert (observed("left"), answers("left")) == ("efa", [("exact", "efa")])


def test_methods_of_two_objects_are_not_confused():
    @dataclass
    class Index:
        found: str

        @rt.operator("retrieve")
        def lookup(self, query):
            return hits(self.found)

    first, second = Index("ab"), Index("cd")
    record(lambda query: fuse(*([first.lookup(query)] if left(query) else []), second.lookup(query)))
    assert (observed("lookup#2"), observed("left")) == ("ab", "cd")


@dataclass(slots=True)
class Hit:
    id: str
    score: float


@pytest.mark.parametrize("make", [dict, Hit])
def test_a_removed_block_leaves_its_inputs_as_they_were(make):
    source = rt.operator("retrieve", name="source")(lambda query: [make(**hit) for hit in hits("abcd")])
    floor = rt.ops.threshold(0.85, name="floor")

    def search(query):
        found = source(query)
        with rt.step("rerank", name="spoil", inputs=[found]) as step:
            for hit in found:
                hit.update(score=1.0) if make is dict else setattr(hit, "score", 1.0)
            found.reverse()
            kept = step.output(found[:3])
        return fuse(kept, floor(found))

    record(search)
    assert observed("spoil") == "abcd"
    assert observed("spoil", "fuse", "floor") == "abcd"
    assert observed("spoil", set={"fuse.weights": [0, 1], "fuse.k": 2}) == "ab"


def test_a_block_whose_replacement_is_ignored_or_never_reached_is_refused():
    def search(query):
        found = left(query)
        with rt.step("filter", name="fresh", inputs=[found]) as step:
            kept = [found[0]]
            step.output(kept)
        return kept

    record(search)
    assert "write `hits = step.output(...)`" in refusal("fresh", live=True)
    assert "ended before its output()" in refusal("fresh", "left", live=True)


def test_a_block_that_uses_up_an_iterator_is_refused():
    def search(query):
        found = iter(left(query))
        with rt.step("select", name="first", inputs=[found]) as step:
            return step.output(list(found)[:1])

    record(search)
    assert "uses up an iterator" in refusal("first", live=True)


def test_a_bypass_stands_in_for_a_removed_operator():
    route = rt.operator("route", name="route", bypass=lambda query: "right")(lambda query: "left")
    record(lambda query: {"left": left, "right": right}[route(query)](query))
    assert "bypass" in refusal("route")
    assert observed("route") == "efa"


def test_a_rule_stands_in_where_the_code_cannot_take_the_value():
    @rt.operator("select", rule=rt.rules.TopK(2))
    def two(candidates):
        return candidates[:2]

    record(lambda query: two(left(query)))
    result = replay("run", set={"two.limit": 3}, live=True)
    assert result.queries[0].ranking == ["a", "b", "c"]
    assert any("TopK rule ran in its place" in line for line in result.assumes)


@pytest.mark.parametrize("bypass", [None, lambda candidates: candidates])
def test_an_operator_with_side_effects_never_runs_again(bypass):
    sent = []

    @rt.operator("filter", side_effects=True, bypass=bypass)
    def log(candidates):
        sent.append(letters(candidates))
        return candidates

    record(lambda query: log(keep(left(query))))
    label, result = answers("keep", live=True, audit=1)[0]
    assert (label, result) == ("observed", "abcd") if bypass else "log has side effects" in result
    assert sent == ["abc"]


def test_answers_are_generated_only_on_request():
    written = []
    write = rt.operator("generate", name="write")(lambda query, found: written.append(letters(found)) or "text")
    record(lambda query: write(query, keep(left(query))))
    assert (observed("keep"), written) == ("abcd", ["abc"])
    assert (observed("keep", code=Code(generate=True)), set(written)) == ("abcd", {"abc", "abcd"})


def test_drift_is_reported_and_nothing_is_learned_from_it():
    index = ["abcd"]
    moving = lane("moving", lambda query: index[0])
    record(lambda query: rerank(query, keep(moving(query))))
    index[0] = "bcd"
    result = replay("run", without="keep", live=True)
    assert (result.live.drifted, result.live.drift_at) == (1, {"moving": 1})
    assert (result.queries[0].ranking, result.queries[0].before) == (["d", "c", "b"], 0.0)
    assert answers("keep")[0][0] == "bounded"


def test_an_audit_does_not_count_a_change_that_could_not_be_run():
    def search(query):
        found = left(query)
        with rt.step("select", name="cut", inputs=[found], rule=rt.rules.TopK(2)) as step:
            step.output(kept := found[:2])
        return kept

    record(search)
    audit = replay("run", without="cut", audit=1).audit
    assert (audit.sampled, audit.compared, audit.disagreements) == (1, 0, ())


def test_an_audit_finds_an_operator_that_is_not_deterministic():
    turns = itertools.cycle(["abcd", "abdc", "adbc"])
    fickle = lane("fickle", lambda query: next(turns))
    record(lambda query: keep(fickle(query)))
    audit = replay("run", without="keep", audit=1).audit
    assert (audit.nondeterministic, audit.compared) == (("fickle",), 0)


def test_unchanged_calls_and_known_scores_are_not_computed_again():
    calls, scored = Counter(), Counter()
    counted = lane("counted", lambda query: calls.update([query]) or "abcd")
    model = rt.ops.rescore(
        lambda q, found: scored.update((q, h["id"]) for h in found) or [QUALITY[h["id"]] for h in found]
    )
    record(lambda query: top(model(query, keep(fuse(counted(query), right(query))))), n=4)
    calls.clear(), scored.clear()
    report = attribute("run", live=True).live
    # The first three searches check the reuse.
    assert (calls["q3"], [scored["q3", letter] for letter in "abcdef"]) == (1, [1] * 6)
    assert report.calls_saved > report.calls > 0 < report.scores_saved


def test_a_reused_call_keeps_the_scores_that_its_candidates_cannot_carry():
    names = rt.operator("retrieve", name="names")(lambda query: list("abc"))
    model = rt.ops.rescore(lambda query, found: [QUALITY[each] for each in found], 2)
    record(lambda query: top(model(query, names(query))))
    assert replay("run", set={"top.k": 1}, live=True).live.withdrawn == ()
    assert answers(set={"rescore.k": 3}) == [("exact", "cba")]


def test_one_variants_mutations_reach_neither_the_next_nor_the_index():
    index = hits("abcd")
    stored = rt.operator("retrieve", name="stored")(lambda query: index)
    floor = rt.ops.threshold(0.85, name="floor")
    record(lambda query: floor(rerank(query, stored(query))))
    index[:] = hits("abcd")
    assert (observed("rerank"), index) == ("ab", hits("abcd"))


def test_a_redacted_query_is_found_again_by_its_id(tmp_path):
    rt.configure(redact=rt.Redaction(patterns=["secret"]))
    path = tmp_path / "queries.jsonl"
    path.write_text(json.dumps({"id": "q0", "text": "secret"}))
    spelled = lane("spelled", lambda query: "abd" if query == "secret" else "h")
    record(lambda query: keep(spelled(query)), queries=path)
    assert observed("keep") == "abd"
    moved = path.rename(tmp_path / "moved.jsonl")
    assert "redacted" in refusal("keep", live=True)
    assert observed("keep", code=Code(queries=moved)) == "abd"


@pytest.mark.parametrize(("restart", "again"), [(False, ["q2", "q3"]), (True, ["q0", "q1", "q2", "q3"])])
def test_an_interrupted_replay_resumes(restart, again):
    asked = []
    counted = lane("counted", lambda query: asked.append(query) or "abcd")
    record(lambda query: rerank(query, keep(counted(query))), n=4)

    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay("run", without="keep", live=True, progress=interrupt)
    asked.clear()
    result = replay("run", without="keep", live=True, code=Code(restart=restart))
    assert (sorted(set(asked)), result.live.resumed) == (again, 4 - len(again))
    assert [query.ranking for query in result.queries] == [list("dcba")] * 4
    assert answers("keep") == [("exact", "dcba")] * 4
    assert replay("run", without="keep", live=True).live.resumed == 0


def test_a_withdrawn_rule_stays_withdrawn():
    @rt.operator("filter", rule=rt.rules.Predicate())
    def two(candidates):
        return candidates[:2]

    record(lambda query: two(fuse(left(query), right(query))))
    assert answers("left") == [("exact", "ea")]
    assert "The rule of two is wrong" in replay("run", without="left", live=True).live.withdrawn[0]
    assert observed(set={"fuse.k": 5}) == "ae"
    assert "the rule of two is not trusted" in refusal("left")
    assert "the rule of two is not trusted" in refusal("right")


def test_code_is_never_imported_on_a_stores_word(tmp_path, monkeypatch):
    source = "from tests.replay.shop import keep, left\nopen('imported', 'w').close()\n"
    (tmp_path / "planted.py").write_text(source + "def search(query):\n    return keep(left(query))\n")
    record("planted:search")
    # As on another machine, which has the store and the file, and never evaluated it.
    monkeypatch.setattr(target, "_in_process", {})
    shutil.rmtree(tmp_path / "state")
    del sys.modules["planted"]
    (tmp_path / "imported").unlink()
    for options in ({"live": True}, {"audit": 1}):
        with pytest.raises(InputError, match="--callable"):
            replay("run", without="keep", **options)
    assert not (tmp_path / "imported").exists()
    assert observed("keep", code=Code(callable="planted:search")) == "abcd"
    del sys.modules["planted"]
