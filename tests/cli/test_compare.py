import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ranktrace_evaluation import evaluate
from tests import support
from tests.evaluation.commands import cli, cli_json
from tests.evaluation.gate.shop import run
from tests.support import labelled

SMALLEST = "checks: [{metric: ndcg@10, max_regression: 0.02}]\n"


def test_colbert_may_replace_bm25_and_not_the_reverse():
    folder = labelled("trec-dl-2019")
    for name in ("bm25", "colbert"):
        evaluate(trec_run=folder / f"run.{name}.txt", qrels=folder / "qrels.dl19-passage.txt", name=name)
    Path("policy.yaml").write_text(SMALLEST)
    for options in ([], ["--policy", "policy.yaml"]):
        better = cli_json("compare", "bm25", "colbert", *options)
        worse = cli_json("compare", "colbert", "bm25", *options, code=1)
        assert (better["verdict"], worse["verdict"]) == ("PASS", "FAIL")
        [check] = better["checks"]
        assert [check["n"], check["baseline"], check["candidate"]] == pytest.approx([43, 0.5058, 0.7320], abs=5e-5)


def test_ten_unchanged_queries_hold_unless_they_are_a_fixed_suite():
    runs = run(10), run(10)
    held = cli("compare", *runs, code=3).stdout
    assert held.startswith("HOLD: ndcg@10 stayed at 1.0000")
    assert "about 149" in held
    assert "--fail-on lets through" in cli("compare", *runs, "--fail-on", "fail,block").stderr
    Path("policy.yaml").write_text(SMALLEST + "fixed_suite: true\n")
    assert cli("compare", *runs, "--policy", "policy.yaml").stdout.startswith("PASS")


def test_a_failed_query_blocks_and_bad_input_is_2():
    runs = run(10), run(10, crashes=[3])
    assert cli_json("compare", *runs, code=4)["verdict"] == "BLOCK"
    Path("policy.yaml").write_text("checks: []")
    assert "no list of checks" in cli("compare", *runs, "--policy", "policy.yaml", code=2).stderr
    assert "its own" in cli("compare", *runs, "--policy", "policy.yaml", "--junit", "policy.yaml", code=2).stderr


def test_a_saved_baseline_fails_a_build_elsewhere_and_the_report_leads_to_the_cause():
    assert cli_json("baseline", run(db="main.duckdb"), "main.baseline", "--db", "main.duckdb")["n"] == 40
    Path("main.duckdb").unlink()
    reports = "--markdown", "out/gate.md", "--junit", "out/gate.xml", "--html", "out/gate.html"
    lines = support.cli("compare", "main.baseline", run(width=15), *reports, code=1).stdout.splitlines()
    assert lines[0].startswith("FAIL: ndcg@10 fell from 1.0000 to 0.5000")
    assert {"  fusion.k: 30 -> 15", "  20 dropped by fusion"} <= set(lines)
    assert "dropped by fusion" in cli(*shlex.split(lines[-1].removeprefix("See it: ranktrace"))).stdout
    assert "- 20 dropped by fusion" in Path("out/gate.md").read_text()
    assert "20 dropped by fusion" in ElementTree.parse("out/gate.xml").find(".//failure").text
    assert "dropped by fusion" in Path("out/gate.html").read_text()
