"""Trade-offs, against figures worked out here and by SciPy."""

import csv
import dataclasses
import json
import math
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from ranktrace_dashboard.charts import frontier_svg
from ranktrace_experiments.sweeps.record import Sweep, SweepRun, SweptStage
from ranktrace_experiments.tradeoffs import weigh
from ranktrace_experiments.tradeoffs.decision import Analysis
from ranktrace_experiments.tradeoffs.effects import PipelinePair, RunFigures, dataset_effects, pairs
from ranktrace_experiments.tradeoffs.results import SweptPipeline
from tests.evaluation.commands import cli, cli_json
from tests.experiments.swept import (
    BM25,
    DENSE,
    LANES,
    PIPELINES,
    RERANK,
    RRF,
    N,
    four_pipelines,
    store_sweep,
    swept_run,
)

ODD = '=cmd|"/c calc"!A1 <b>&\x1b[2J'


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    db = tmp_path_factory.mktemp("swept") / "traces.duckdb"
    runs = four_pipelines(db)
    failing = swept_run(db, "news", ODD, (DENSE,), lambda n: min(n % 10, 1), 100, 0, latency="carried")
    store_sweep(db, "two", [*runs[:2], dataclasses.replace(runs[0], dataset="news"), failing])
    return db


def reciprocal_ranks(label):
    return np.array([1 / PIPELINES[label][1](n) for n in range(N)])


def made(label, scores, p95=None, cost=None, failed=0):
    latency = {"p50": p95, "p95": p95} if p95 else {}
    mean = math.fsum(scores) / len(scores)
    figures = ({"m": mean}, (max(mean - 0.1, 0), mean + 0.1), latency, "measured" if p95 else "unmeasured", cost)
    return RunFigures(SweptPipeline(label, label, (label,), len(scores), failed, *figures), dict(enumerate(scores)))


def weighed(*measured, budget=None, min_gain=0.0, paired=()):
    analysis = Analysis(Sweep("id", "name", 0, ("m",), ()), "m", (dataset_effects("data", measured, paired),))
    return analysis.tradeoffs(budget, min_gain)


def hits(n, of=30):
    return [1.0] * n + [0.0] * (of - n)


def test_each_effect_is_paired_counted_and_corrected(db):
    [part] = weigh("four", db=db).datasets
    assert [(each.before, each.change) for each in part.effects] == [
        ("dense", "add bm25, with rrf"),
        ("bm25", "add dense, with rrf"),
        ("bm25", "add rerank"),
        ("bm25", "replace bm25 with dense"),
    ]
    for each in part.effects:
        deltas = reciprocal_ranks(each.after) - reciprocal_ranks(each.before)
        assert (each.n, each.wins, each.losses, each.ties) == (N, sum(deltas > 0), sum(deltas < 0), sum(deltas == 0))
        assert each.delta == pytest.approx(deltas.mean()) and each.interval[0] < each.delta < each.interval[1]
    # Five queries lose and none wins.
    assert part.effects[1].p == stats.binomtest(0, 5).pvalue
    assert [each.p_adjusted for each in part.effects] == pytest.approx(
        stats.false_discovery_control([e.p for e in part.effects])
    )
    assert [each.finding for each in part.effects] == ["loss", "not shown", "gain", "gain"]
    assert part.effects[2].cost_delta_per_1000 == pytest.approx(2) and part.effects[2].p95_delta_ms == pytest.approx(
        59_500, rel=0.1
    )
    findings = [each.finding for each in weigh("four", min_gain=0.25, db=db).datasets[0].effects]
    assert findings == ["loss", "not shown", "gain", "small gain"]


def test_the_command_gives_a_verdict_tables_and_files(db):
    options = ["tradeoffs", "four", "--db", db, "--latency-budget-ms", 20_000]
    lines = cli(*options, "--csv", "a.csv", "--effects-csv", "b.csv", "--plot", "c.svg").stdout.splitlines()
    assert lines[0].startswith("Within 20,000 ms at p95, dense scores best (mrr@10 0.7500 in 4,")
    assert lines[4].endswith("choice") and "dominated by dense" in lines[5] and lines[6].endswith("over budget")
    assert cli_json(*options) == json.loads(json.dumps(dataclasses.asdict(weigh("four", latency_budget_ms=2e4, db=db))))
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert {row["pipeline"]: float(row["mrr@10"]) for row in rows} == pytest.approx(
        {label: reciprocal_ranks(label).mean() for label in PIPELINES}
    )
    assert [row["chosen"] for row in rows] == ["False", "True", "False", "False"]
    assert [row["wins"] for row in csv.DictReader(Path("b.csv").read_text().splitlines())] == ["0", "0", "22", "20"]
    dots = {
        g[0].text.split(":")[0]: g[2].attrib for g in ElementTree.parse("c.svg").iter() if "point" in g.get("class", "")
    }
    assert sorted(dots, key=lambda label: float(dots[label]["cx"])) == list(PIPELINES)
    assert sorted(dots, key=lambda label: -float(dots[label]["cy"])) == sorted(
        PIPELINES, key=lambda label: reciprocal_ranks(label).mean()
    )


def test_any_metric_can_decide(db):
    result = weigh("four", metric="recall@2", db=db)
    expected = [np.mean(reciprocal_ranks(label) >= 0.5) for label in PIPELINES]
    assert [each.metrics["recall@2"] for each in result.datasets[0].pipelines] == expected
    assert result.datasets[0].choice == "dense"  # The reranker ties with it, and is slower.


def test_several_datasets_failures_and_names_that_are_not_plain(db):
    done = cli("tradeoffs", "two", "--db", db, "--csv", "a.csv", "--plot", "a.svg")
    assert done.stdout.startswith("With no latency budget, the choice depends on the dataset: dense on shop, and =cmd")
    assert "\x1b" not in done.stdout + done.stderr
    assert "4 of 40 queries failed" in done.stderr and "includes cached stages" in done.stderr
    last = list(csv.DictReader(Path("a.csv").read_text().splitlines()))[-1]
    assert (last["pipeline"], last["mrr@10"], last["latency"]) == (f"'{ODD}", "0.9", "carried")
    texts = "".join(ElementTree.parse("a.svg").getroot().itertext())
    assert "<b>&" in texts and "shop: mrr@10" in texts and "news: mrr@10" in texts


def test_a_deleted_run_leaves_the_rest_of_its_sweep(db, tmp_path):
    copy = shutil.copytree(db.parent, tmp_path / "copy") / db.name
    cli("delete", "--run", "dense", "--db", copy)
    [part] = weigh("four", db=copy).datasets
    assert [each.change for each in part.effects] == ["add dense, with rrf", "add rerank"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "The sweeps, newest first: two, four"),
        (["four", "--latency-budget-ms", "0"], "above zero"),
        (["four", "--latency-budget-ms", "nan"], "above zero"),
        (["four", "--min-gain", "5"], "from 0 to 1"),
        (["four", "--metric", "vibes"], "unknown metric"),
        (["four", "--plot", "a.png"], "End its name in .svg"),
        (["four", "--csv", "no/a.csv"], "its folder does not exist"),
        (["four", "--csv", "a.csv", "--effects-csv", "./a.csv"], "two outputs"),
    ],
)
def test_bad_input(db, arguments, message):
    assert message in cli("tradeoffs", *arguments, "--db", db, code=2).stderr


def test_pairs_differ_by_exactly_one_stage():
    deeper, deepest = (dataclasses.replace(BM25, parameters={"k": k}) for k in (50, 100))
    splade, spell = SweptStage("splade", "splade", "retrieve", lane=1), SweptStage("spell", "spelling", "rewrite")
    shapes = {
        "a": (BM25,),
        "a50": (deeper,),
        "a100": (deepest,),
        "a100 r": (deepest, RERANK),
        "s d r": (spell, DENSE, RERANK),
        "s two": (spell, *LANES, RRF),
        "s a": (spell, BM25),
        "s three": (spell, LANES[0], splade, dataclasses.replace(DENSE, lane=2), RRF),
    }
    found = pairs([SweepRun(label, "data", label, steps) for label, steps in shapes.items()])
    assert {(pair.before, pair.after): pair.change for pair in found} == {
        ("a100", "a100 r"): "add rerank",
        ("a", "s a"): "add spell",
        ("s a", "s two"): "add dense, with rrf",
        ("s two", "s three"): "add splade",
        ("a", "a50"): "bm25.k from 10 to 50",
        ("a", "a100"): "bm25.k from 10 to 100",
    }


def test_an_added_stage_is_named_with_its_grid_values():
    runs = [SweepRun("a", "data", "a", (BM25,), {"bm25.k": 10})]
    for depth in (5, 9):
        steps = BM25, dataclasses.replace(RERANK, parameters={"depth": depth})
        runs.append(SweepRun(str(depth), "data", str(depth), steps, {"bm25.k": 10, "rerank.depth": depth}))
    changes = [pair.change for pair in pairs(runs)]
    assert changes == ["add rerank (depth=5)", "add rerank (depth=9)", "rerank.depth from 5 to 9"]


def test_a_difference_that_chance_could_give_dominates_nothing():
    result = weighed(
        made("fast", hits(20), 10),
        made("close", hits(18), 50),
        made("poor", hits(5), 50),
        made("twin", hits(20), 10.5),
        made("wasteful", hits(20), 30),
        made("dear", hits(20), 5, cost=3.0),
        made("untimed", hits(3)),
    )
    standings = [each.standing for each in result.datasets[0].pipelines]
    assert standings == ["frontier", "undecided", "dominated", "undecided", "dominated", "frontier", "unplaced"]
    assert "Not timed, so not drawn: untimed" in frontier_svg(result)


def test_the_frontier_and_the_choice_against_brute_force():
    rng = random.Random(0)
    for _ in range(15):
        points = [(rng.randint(1, 6), rng.choice([1, 5, 20, 90]), rng.choice([0, 0, 2])) for _ in range(6)]
        budget = rng.choice([5, 20, 100])
        result = weighed(*(made(str(at), hits(q, 6), t, c) for at, (q, t, c) in enumerate(points)), budget=budget)
        [part] = result.datasets
        beaten = [any(o != (q, t, c) and o[0] >= q and o[1] <= t and o[2] <= c for o in points) for q, t, c in points]
        assert [each.standing != "frontier" for each in part.pipelines] == beaten
        assert points[int(part.choice)][0] == max(q for q, t, _ in points if t <= budget)
        assert not beaten[int(part.choice)]
        ElementTree.fromstring(frontier_svg(result))


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({"budget": 1}, "No pipeline answers within 1 ms at p95; the fastest, a, takes 2.00 ms."),
        ({"budget": 2}, "Within 2 ms at p95, a is the only choice (m 0.2000 in 2.00 ms)."),
        ({"budget": 50}, "Within 50 ms at p95, b scores best (m 0.6000 in 30.0 ms)."),
        (
            {"budget": 500},
            "Within 500 ms at p95, c scores best (m 0.7000 in 400 ms), "
            "but it is not shown to beat the faster b (0.6000 in 30.0 ms).",
        ),
        (
            {"budget": 500, "min_gain": 0.15},
            "Within 500 ms at p95, choose b (m 0.6000 in 30.0 ms), as c gains only 0.1000, under the minimum of 0.15.",
        ),
        ({}, "With no latency budget, d scores best (m 1.0000, latency not measured)."),
    ],
)
def test_verdicts(limits, verdict):
    pipelines = made("a", hits(6), 2), made("b", hits(18), 30), made("c", hits(21), 400), made("d", hits(30))
    assert weighed(*pipelines, **limits).verdict == verdict


def test_what_cannot_be_chosen_and_what_is_close():
    assert weighed(made("a", hits(0), failed=30)).verdict.startswith("Every query failed")
    assert weighed(made("a", hits(0), 5)).verdict.startswith("Every pipeline scores zero")
    assert weighed(made("a", hits(9)), budget=5).verdict.startswith("No pipeline was timed")
    [close, few] = weighed(made("a", hits(5, 9), 98), budget=100).datasets[0].warnings
    assert "may cross it" in close and "9 queries is rough" in few


def test_a_lone_finding_among_many_is_corrected_away():
    others = [made(str(n), hits(11 + n % 2), 5) for n in range(9)]
    measured = [made("base", hits(10), 1), made("lucky", hits(16), 2), *others]
    paired = [PipelinePair("s", "add s", True, "base", each.label) for each in measured[1:]]
    [part] = weighed(*measured, paired=paired).datasets
    assert part.effects[0].p < 0.05 < part.effects[0].p_adjusted
    assert (part.effects[0].finding, part.choice, part.rival) == ("not shown", "lucky", "base")


def test_the_best_and_the_worst_of_many_equal_pipelines_are_not_told_apart():
    rng = np.random.default_rng(0)
    claims = 0
    for _ in range(40):
        # Fourteen queries, so that each test is exact and quick.
        equals = [made(str(at), rng.random(14).tolist(), 5 + rng.random()) for at in range(30)]
        claims += any(each.standing == "dominated" for each in weighed(*equals).datasets[0].pipelines)
    assert claims <= 2


def test_a_lead_that_chance_could_give_is_doubted_though_the_leader_is_the_fastest():
    assert weighed(made("a", hits(20), 5), made("b", hits(19), 6), made("c", hits(2), 7)).verdict.endswith(
        "a scores best (m 0.6667 in 5.00 ms), but it is not shown to beat the next best, b (0.6333 in 6.00 ms)."
    )
    assert weighed(made("a", hits(20), 5), made("c", hits(2), 7)).verdict.endswith("(m 0.6667 in 5.00 ms).")
    assert "a ties for the best score" in weighed(made("a", hits(20), 5), made("b", hits(20), 6)).verdict


def test_rounding_decides_nothing():
    [part] = weighed(made("a", hits(18), 5), made("b", hits(21), 50), min_gain=0.1).datasets
    assert part.choice == "b", "it gains exactly the minimum"
    [part] = weighed(made("fast", [0.3, 0.0], 5), made("slow", [0.1, 0.2], 50)).datasets
    assert part.choice == "fast"
    paired = [PipelinePair("s", "add s", True, "a", "b")]
    [part] = weighed(made("a", [0.0] * 9, 5), made("b", [0.23] * 9, 9), min_gain=0.23, paired=paired).datasets
    assert part.effects[0].finding == "gain"


def test_no_choice_on_any_dataset_is_said_plainly(db):
    assert weigh("two", latency_budget_ms=0.001, db=db).verdict.endswith("there is no choice on any of the 2 datasets.")


def changes(**shapes):
    found = pairs([SweepRun(label, "data", label, steps) for label, steps in shapes.items()])
    return {(pair.before, pair.after): pair.change for pair in found}


def test_a_lane_comes_with_its_weight_and_an_option_is_named_alone():
    def fusion(*weights):
        return dataclasses.replace(RRF, parameters={"weights": list(weights)})

    third = SweptStage("splade", "splade", "retrieve", lane=2)
    assert changes(two=(*LANES, fusion(1, 2)), three=(*LANES, third, fusion(1, 2, 3))) == {
        ("two", "three"): "add splade"
    }
    a, b = (dataclasses.replace(BM25, parameters={"options": {"index": "shop", "boost": n}}) for n in (1, 2))
    assert changes(a=(a,), b=(b,)) == {("a", "b"): "bm25.options.boost from 1 to 2"}


def test_pipelines_whose_difference_was_not_stored_are_not_taken_for_each_other():
    # As with two prompts that differ only past the length that is kept.
    hyde = SweptStage("hyde", "hyde", "rewrite", {"prompt": "cut short"})
    found = changes(plain=(BM25,), a=(hyde, BM25), b=(hyde, BM25), ar=(hyde, BM25, RERANK), br=(hyde, BM25, RERANK))
    assert found == {("plain", "a"): "add hyde", ("plain", "b"): "add hyde"}
