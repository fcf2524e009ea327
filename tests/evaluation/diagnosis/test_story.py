"""The story that `explain`, the report and the Run graph tell of drawn programs, against the programs' own books."""

import os
import random
import re
from collections import Counter, defaultdict
from statistics import mean

import pytest

import ranktrace as rt
from ranktrace_collector import RunRecord
from ranktrace_dashboard.charts import operator_graph
from ranktrace_evaluation.chunks import by_parent
from ranktrace_evaluation.diagnosis.explain import explanation
from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.reports.run_summary import summary_of
from ranktrace_evaluation.runs import JudgedQuery
from tests.evaluation.diagnosis.programs import DOCUMENTS, Search, Step, documents, draw, ids
from tests.evaluation.diagnosis.test_explain import lane, left, record, right

PROGRAMS = int(os.environ.get("RANKTRACE_TEST_PROGRAMS", "120"))
K = 3
RELEVANT = set(DOCUMENTS[:9])
COUNTS = {
    "found": "found {}",
    "recovered": "recovered {}",
    "twice": "{} came twice",
    "lost": "lost {}",
    "elsewhere": "{} in another lane",
    "others": "also dropped {}",
    "stranded": "{} not passed on",
    "failed": "failed in {}",
    "below": "{} below rank",
    "delivered": "✓ {} of",
}


def searches(seed):
    program, chunked = draw(random.Random(seed))
    for n in range(4):
        search = Search(program, chunked, f"{seed}/{n}", rt.operator)
        trace = record(lambda query, search=search: search(query))
        assert bool(trace.root.error) == search.crashed
        judgments = Judgments(dict.fromkeys(sorted(RELEVANT), 1))
        yield search, by_parent(JudgedQuery(f"q{n}", trace, judgments, error=trace.root.error))


def summary(queries):
    return summary_of(RunRecord("run", "run", 0, {"metrics": [f"recall@{K}"]}), queries)


def relevant_ranks(step):
    return {doc: rank for doc, rank in step.ranks.items() if doc in RELEVANT}


def check_explanation(search, query):
    told = explanation(query, k=K)
    labels = {operator.name: operator.label for operator in told.operators}
    assert len(set(labels.values())) == len(labels)
    fates = {each.id: (each.cause, labels.get(each.operator)) for each in told.documents}
    assert [each.id for each in told.ranking] == ids(search.last.hits)
    if search.ambiguous:
        # Which code dropped a document is then a guess that fits the record. What became of it is still certain,
        # except that a fallback which was cut away whole leaves the same record as a search that had none.
        stranded = {doc for step in search.steps if step.failed for doc in step.entered}
        for doc, (cause, _) in fates.items():
            true = search.fate(doc, K)[0]
            assert cause == true or (cause, true, doc in stranded) == ("error", "dropped", True)
        return
    assert not any(operator.recovered for operator in told.operators), "no program has a second hop"
    assert {op.label: (op.present, op.dropped, op.size, bool(op.error)) for op in told.operators} == {
        step.label: (
            relevant_ranks(step),
            {doc: step.rank_on_entry(doc) for doc in RELEVANT & step.dropped},
            None if step.failed else len(step.hits),
            step.failed,
        )
        for step in search.steps
    }
    assert fates == {doc: search.fate(doc, K) for doc in RELEVANT}
    steps, final = {step.label: step for step in search.steps}, documents(search.last.hits)
    assert {each.id: each.rank for each in told.documents if each.id in final} == {
        doc: final.index(doc) + 1 for doc in RELEVANT.intersection(final)
    }
    for operator in told.operators:
        step = steps[operator.label]
        if not step.encloses:
            given = {labels[each.operator]: each.size for each in operator.inputs if each.size}
            assert given == {source.label: len(source.hits) for source in step.sources}
        if operator.did:
            check_sentence(operator.did, step)


def check_sentence(did, step):
    assert all(source.label in did for source in step.sources), did
    if slices := re.fullmatch(r"(?:joined|kept(?= \d)) (.*the first \d+ of .*|.* from rank .*)", did):
        # The sentence is a recipe, which must give the list.
        lists = {source.label: ids(source.hits) for source in step.sources}
        labels = "|".join(map(re.escape, sorted(lists, key=len, reverse=True)))
        parts = re.findall(rf"(?:(\d+) of )?({labels})(?: from rank (\d+))?", slices[1])
        made = [id for size, label, start in parts for id in lists[label][int(start or 1) - 1 :][: int(size or 99)]]
        assert made == ids(step.hits), did
        return
    name = ids if "parent_id" in step.hits[0] else documents
    given = {id for source in step.sources for id in name(source.hits)}
    if dropped := len(given - set(ids(step.hits))):
        assert re.search(rf"kept the first {len(step.hits)}\b|dropped {dropped} of the {len(given)}\b", did), did
    else:
        assert "kept" not in did and "dropped" not in did, did


def check_report(done, run):
    lost, causes, steps = Counter(), Counter(), defaultdict(list)
    for search, _ in done:
        fates = [search.fate(doc, K) for doc in RELEVANT]
        lost.update(label for _, label in fates if label)
        causes.update(cause for cause, _ in fates)
        for step in search.steps:
            steps[step.label].append(step)
    operators = run.evaluation.operators
    assert {each.name: (each.lost, each.failed) for each in operators} == {
        label: (lost[label], sum(step.failed for step in calls)) for label, calls in steps.items()
    }
    for operator in operators:
        if (calls := steps[operator.name])[0].traced:
            sizes = [len(step.hits) for step in calls if not step.failed]
            # All but the operators after the fatal one have run, or been skipped, by the time that it raises.
            late = any(search.follows_fatal(operator.name) for search, _ in done)
            called = [any(step.label == operator.name for step in search.steps) for search, _ in done]
            n = sum(was or (late and search.crashed) for was, (search, _) in zip(called, done, strict=True))
            assert operator.n == n
            assert operator.candidates == (pytest.approx(mean(sizes)) if sizes else None)
            assert operator.recall == pytest.approx(
                sum(len(relevant_ranks(step)) for step in calls) / n / len(RELEVANT)
            )
    assert sum(each.unknown for each in operators) == causes["error"]
    assert run.evaluation.metrics[f"recall@{K}"] == pytest.approx(causes["delivered"] / len(RELEVANT) / len(done))
    assert (run.delivered, run.evaluation.below_k) == (causes.pop("delivered", 0), causes["below_k"])
    assert sum((Counter({each.cause: each.count}) for each in run.evaluation.misses), Counter()) == causes


def printed(box):
    """The counts in a box of the Run graph."""
    said = " | ".join(text for _, text in box.lines)
    return Counter({name: int(n) for name, words in COUNTS.items() for n in re.findall(words.format(r"(\d+)"), said)})


def check_graph(done, run):
    links, boxes = Counter(), defaultdict(Counter)
    for search, _ in done:
        fates = {doc: search.fate(doc, K) for doc in RELEVANT}
        result = Step(RESULT, search.last.sources, search.last.hits)
        for step in (*search.steps, result):
            carried = {(source.label, step.label): len(relevant_ranks(source)) for source in step.sources}
            entered, lost = RELEVANT & step.entered, [label for _, label in fates.values()].count(step.label)
            links.update(carried)
            # Where a search crashed, what a step dropped is not lost, and may still have been in another lane.
            gone = {doc for doc in RELEVANT & step.dropped if search.crashed and not search.beside(step, doc)}
            boxes[step.label].update(
                found=len(relevant_ranks(step).keys() - entered),
                twice=sum(carried.values()) - len(entered),
                lost=lost,
                elsewhere=len(RELEVANT & step.dropped) - lost - len(gone),
                others=len(gone),
                stranded=len(entered) * step.failed,
                failed=int(step.failed),
            )
        causes = Counter(cause for cause, _ in fates.values())
        boxes[RESULT].update(below=causes["below_k"], delivered=causes["delivered"])
    drawing = operator_graph(run)
    drawn = Counter({(each.link.source, each.link.target): each.link.relevant or 0 for each in drawing.ribbons})
    assert drawn == links
    assert {box.name: printed(box) for box in drawing.boxes} == boxes


def check_balance(run):
    """From what is printed alone: a box's edges bring what it passes on, and what its lines account for."""
    reasons = [each.reason for each in run.evaluation.misses]
    assert len(set(reasons)) == len(reasons)
    for box in operator_graph(run).boxes:
        said = printed(box)
        arrived = sum(link.relevant or 0 for link in run.links if link.target == box.name)
        gone = sum(said[name] for name in ("lost", "below", "elsewhere", "others", "twice", "stranded"))
        left = said["delivered"] if box.name == RESULT else int(re.search(r"(\d+) went out", box.tooltip)[1])
        assert arrived + said["found"] + said["recovered"] == left + gone, box
        assert not (said["failed"] and ("kind", "lost none") in box.lines)


def check_run(done):
    check_balance(summary([query for _, query in done]))
    if certain := [pair for pair in done if not pair[0].ambiguous]:
        run = summary([query for _, query in certain])
        check_report(certain, run)
        check_graph(certain, run)


def test_every_count_equals_the_program_s_own():
    ambiguous = Counter()
    for seed in range(PROGRAMS):
        done = list(searches(seed))
        try:
            for search, query in done:
                check_explanation(search, query)
                ambiguous[search.ambiguous] += 1
            check_run(done)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {done[0][0].program}")
            raise
    assert ambiguous[False] > 10 * ambiguous[True]


@pytest.mark.parametrize(
    ("code", "did"),
    [
        (lambda q, n: left(q)[: 2 * n], "kept at most the first 2 of left"),
        (lambda q, n: (lane("some", "ab"[n:])(q) + right(q))[:4], "joined some and right, and kept the first 4"),
        (lambda q, n: lane("some", "ab"[n:])(q) + right(q)[:2], "joined some and the first 2 of right"),
    ],
)
def test_a_step_is_told_in_words_that_fit_every_query(code, did):
    traces = [record(lambda query, n=n: code(query, n)) for n in (0, 1)]
    run = summary([JudgedQuery(str(n), trace, Judgments({"a": 1})) for n, trace in enumerate(traces)])
    assert run.evaluation.operators[-1].did == did
