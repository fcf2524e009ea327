import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import cli, cli_json

APPLICATION = """
import ranktrace as rt

print("loading")

@rt.operator("retrieve", rule=rt.rules.Prefix())
def words(query, k=4):
    return [(name, 1.0) for name in "abcd"[:k]]

@rt.operator("retrieve")
def vectors(query):
    return [("e", 1.0), ("a", 0.5)]

fusion = rt.ops.rrf(3, name="fusion")
rerank = rt.ops.rescore(lambda query, hits: [ord(name) for name, _ in hits], name="rerank")

@rt.pipeline
def search(query):
    return rerank(query, fusion(words(query), vectors(query)))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "app.py").write_text(APPLICATION)
    (folder / "queries.jsonl").write_text("\n".join(json.dumps({"id": f"q{n}", "text": f"q {n}"}) for n in range(40)))
    (folder / "qrels.txt").write_text("\n".join(f"q{n} 0 d 1" for n in range(40)))
    return folder


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "state"))
    if not Path(".ranktrace").exists():
        cli("evaluate", "app:search", "--queries", "queries.jsonl", "--qrels", "qrels.txt", "--metric", "recall@10")
    return "search"


def test_from_a_bound_to_a_confirmed_change(run):
    bounded = cli_json("replay", run, "--set", "fusion.k=5", "--metric", "ndcg@10")
    assert (bounded["delta"], bounded["labels"]) == (None, {"bounded": 40})
    # The fusion is ranktrace's own code, so nothing is assumed of it.
    assert bounded["assumes"] == ["rerank follows its Pointwise rule on inputs that were not recorded, too."]
    assert bounded["queries"][0] | {"reason": ""} == {
        "query_id": "q0",
        "label": "bounded",
        "ranking": None,
        "before": 0.0,
        "after": None,
        "reason": "",
        "drift": None,
        "low": pytest.approx(0.38685, abs=1e-5),
        "high": 1.0,
    }
    live = cli_json("replay", run, "--set", "fusion.k=5", "--without", "vectors", "--live")
    assert (live["delta"], live["queries"][0]["ranking"], live["labels"]) == (1.0, list("dcba"), {"observed": 40})
    text = cli("replay", run, "--set", "fusion.limit=5", "--audit", "3", "--query", "q1").stdout
    assert text.startswith("With fusion.limit=5, recall@10 rises from 0.0000 to 1.0000 (+1.0000).\nAnswers: 1 exact.")
    assert "New ranking: e d c b a" in text and "no offline answer disagrees" in text
    assert cli("attribute", run).stdout.startswith("Of recall@10, fusion costs 1.0000.")
    assert "recall@10 rises by 1.0000 on 20 held-out queries" in cli("suggest", run).stdout


def test_attribute_and_suggest_as_json(run):
    result = cli_json("attribute", run, "--live")
    deltas = {operator["name"]: operator["delta"] for operator in result["operators"]}
    assert deltas == {"words": 0.0, "vectors": 0.0, "fusion": 1.0, "rerank": 0.0}
    assert sum(operator["shapley"]["value"] for operator in result["operators"]) == pytest.approx(result["total"])
    assert result["live"]["calls_saved"] > result["live"]["calls"]
    best = cli_json("suggest", run)["suggestions"][0]
    assert (list(best["set"]), best["label"], len(best["helps"]), best["hurts"]) == (["fusion.k"], "exact", 20, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope", "--without", "words"], "The runs, newest first: search"),
        (["search", "--without", "wrods"], "no operator 'wrods'. Its operators are: words, vectors, fusion, rerank"),
        (["search"], "--without or --set"),
        (["search", "--set", "untraced.limit=20"], "make that code an operator"),
        (["--without", "words"], "name either a run"),
        (["search", "--set", "fusion.k"], "OPERATOR.PARAMETER=VALUE"),
        (["search", "--set", "fusion.width=3"], "no parameter 'width'. It has: k, constant, weights"),
        (["search", "--set", "fusion.k=many"], "must be a whole number"),
        (["search", "--set", "fusion.weights=1,2,3"], "fuses 2 lanes"),
        (["search", "--set", "fusion.rule=borda"], "The methods are rrf, rrf10"),
        (["search", "--set", "fusion.rule=60"], "The methods are rrf, rrf10"),
        (["search", "--set", "fusion.rule=zscore:0.3,many"], "a number for each lane"),
        (["search", "--set", "fusion.rule=zscore:nan,1"], "a number for each lane"),
        (["search", "--set", "fusion.rule=zscore:0,0"], "other than 0"),
        (["search", "--set", "fusion.rule=max:1,2,3"], "fuses 2 lanes"),
        (["search", "--set", "rerank.rule=rrf"], "only a fuse operator's rule can be set. Those here are: fusion"),
        (["search", "--set", "fusion.rule=max", "--set", "fusion.weights=1,2"], "fusion.weights would do nothing"),
        (["search", "--set", "fusion.k=2", "--set", "fusion.limit=4"], "are one parameter"),
        (["search", "--without", "words", "--query", "q99"], "no query or trace 'q99'"),
        (["search", "--without", "words", "--callable", "app:search"], "Add --live"),
        (["search", "--without", "words", "--live", "--callable", "missing:search"], "missing"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, message, capsys, monkeypatch):
    from ranktrace_cli.main import main

    monkeypatch.setattr("sys.argv", ["ranktrace", "replay", *arguments])
    with pytest.raises(SystemExit) as stopped:
        main()
    printed = capsys.readouterr()
    assert (stopped.value.code, printed.out, printed.err.count("\n")) == (2, "", 1)
    assert message in printed.err


UNDECLARED = """
import ranktrace as rt

@rt.operator("rewrite")
def lower(query):
    return query.lower()

@rt.operator("retrieve")
def words(query):
    return [(name, (5 - at) ** 2 + int(query[2:])) for at, name in enumerate("abcd")]

@rt.operator("retrieve")
def vectors(query):
    return [("e", 9.0), ("d", 7.5 + int(query[2:]) / 50), ("a", 1.0)]

@rt.operator("fuse")
def blend(first, second, alpha=0.5):
    totals = {}
    for hits, weight in ((first, alpha), (second, 1 - alpha)):
        for name, score in hits:
            totals[name] = totals.get(name, 0) + weight * score
    return sorted(totals.items(), key=lambda hit: -hit[1])

@rt.operator("select")
def top(hits, k=3):
    return hits[:k]

@rt.pipeline
def search(query):
    query = lower(query)
    return top(blend(words(query), vectors(query)))
"""
STORE = ("--db", "other store.duckdb")


@pytest.fixture
def undeclared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("undeclared.py").write_text(UNDECLARED)
    rows = ({"id": f"q{n}", "text": f"Q {n}", "relevant_doc_ids": ["d"], "team": n % 2} for n in range(24))
    Path("queries.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return cli_json("evaluate", "undeclared:search", "--queries", "queries.jsonl", *STORE)["run"]


def proposed(text):
    [line] = (line for line in text.splitlines() if line.startswith("  ranktrace "))
    return shlex.split(line, comments=True)[1:]


def test_each_assumption_is_stated_once_and_the_proposed_test_runs_as_printed(undeclared, tmp_path):
    replay = ("replay", undeclared, "--without", "vectors", "--metric", "mrr@3", *STORE)
    attribute = ("attribute", undeclared, "--by", "team", "--metric", "mrr@3", *STORE)
    texts = {}
    for words in (replay, ("replay", undeclared, "--without", "blend", *STORE), attribute):
        assumes, texts[words] = cli_json(*words)["assumes"], cli(*words).stdout
        assert assumes and [texts[words].count(each.rstrip(".")) for each in assumes] == [1] * len(assumes)
    headline = texts[replay].splitlines()[0]
    assert all(word in headline for word in ("probably", ", if ", "`blend`", "`top`"))
    slices = [line.split() for line in texts[attribute].splitlines() if "team=" in line]
    assert [row[3:] for row in slices if row[0] == "lower"] == [["not_replayable"]] * 2

    tested = cli_json(*proposed(texts[replay]))
    assert (tested["metric"], tested["labels"]) == ("mrr@3", {"exact": 24})
    tested = cli_json(*proposed(texts[attribute]))
    assert {(each["label"], len(each["slices"])) for each in tested["operators"]} == {("observed", 2)}

    # As on another machine, where nothing says which code made the run.
    shutil.rmtree(tmp_path / "state")
    assert "--callable" in proposed(cli("replay", undeclared, "--set", "blend.alpha=0.9", *STORE).stdout)


def test_a_command_in_an_error_is_for_the_same_store(undeclared, capsys, monkeypatch):
    from ranktrace_cli.main import main

    monkeypatch.setattr("sys.argv", ["ranktrace", "replay", undeclared, "--without", "top", "--query", "q99", *STORE])
    with pytest.raises(SystemExit):
        main()
    assert "Q 23" in cli(*shlex.split(capsys.readouterr().err.split("`")[1])[1:]).stdout


def test_a_withdrawal_says_which_inference_was_wrong(undeclared):
    result = cli_json("replay", undeclared, "--set", "blend.alpha=0.9", "--live", *STORE)
    withdrawn = " ".join(result["live"]["withdrawn"])
    assert "1 - `alpha` and `alpha`" in withdrawn and "`alpha` and 1 - `alpha`" not in withdrawn
    assert "--live" not in withdrawn
    assert cli_json("replay", undeclared, "--set", "blend.alpha=0.8", *STORE)["labels"] == {"exact": 24}
