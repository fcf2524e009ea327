"""The demo as a newcomer meets it: one command, then the commands that it names, each in a process of its own."""

import json
import os
import re
import shlex
import socket
from types import SimpleNamespace

import pytest

from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Selection
from ranktrace_evaluation import diagnose, score
from ranktrace_experiments.demo.data import unlabelled
from tests.support import cli, cli_json


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Run where the environment names another back end, which is a socket of the test's own."""
    folder = tmp_path_factory.mktemp("demo")
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    options = {"cwd": folder, "env": env | {"XDG_STATE_HOME": str(folder / "state")}}
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        ambient = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{elsewhere.getsockname()[1]}",
            "OTEL_SERVICE_NAME": "mine",
        }
        done = cli("demo", cwd=folder, env=options["env"] | ambient)
        db = folder / ".ranktrace" / "traces.duckdb"
        yield SimpleNamespace(out=done.stdout, err=done.stderr, db=db, options=options, elsewhere=elsewhere)


def test_it_fits_a_screen_and_says_that_the_corpus_is_synthetic(demo):
    lines = demo.out.splitlines()
    assert "synthetic" in lines[0]
    assert len(lines) <= 36 and max(map(len, lines)) <= 100
    assert demo.err == ""


def test_its_traces_go_nowhere_else(demo):
    demo.elsewhere.setblocking(False)
    with pytest.raises(BlockingIOError):
        demo.elsewhere.accept()


def test_the_printed_figures_are_those_of_the_stored_runs(demo):
    before, after = score("demo", db=demo.db), score("demo-widened", db=demo.db)
    lost = {operator.name: operator.lost for operator in before.operators}
    assert f"merge drops {lost['merge']} of the {before.relevant} relevant" in demo.out
    assert f"from {before.metrics['ndcg@10']:.3f} to {after.metrics['ndcg@10']:.3f}" in demo.out
    assert after.metrics["ndcg@10"] > before.metrics["ndcg@10"] + 0.1
    assert lost["merge"] > lost["access"] > 0
    assert "never retrieved" in {miss.reason for miss in before.misses}
    assert "demoted" in {miss.diagnosis for miss in after.misses}


def test_the_store_has_unlabelled_traffic_with_snippets(demo):
    with open_store(demo.db) as store:
        traces = [trace for batch in store.traces(Selection(production=True, service="demo-wiki")) for trace in batch]
    assert f"and {len(traces)} unlabelled searches" in demo.out
    assert all(trace.complete and trace.query_intact for trace in traces)
    assert all(id in trace.documents for trace in traces for id in trace.ranking.ids)


def test_it_opens_with_the_one_fault_of_its_traffic_which_the_labelled_runs_lack(demo):
    found = diagnose(db=demo.db)
    [fault] = [each for each in found.findings if each.severity != "notice"]
    assert (fault.severity, fault.operator) == ("fault", "rerank")
    planted = sum("ERROR" in text for text in unlabelled(found.n))
    assert fault.searches == pytest.approx(planted, abs=1) and "estimated" not in fault.summary
    assert fault.summary in " ".join(demo.out.split("\n\n")[1].split())
    assert not diagnose("demo", db=demo.db).faults and not diagnose("demo-widened", db=demo.db).faults


def test_suggest_finds_the_merge_later_and_predicted_the_second_run(demo):
    [best, *_] = cli_json("suggest", "demo", **demo.options)["suggestions"]
    width = int(re.search(r"the best is merge\.k=(\d+)", demo.out)[1])
    assert (list(best["set"]), best["label"]) == (["merge.k"], "exact")
    predicted = cli_json("replay", "demo", "--set", f"merge.k={width}", **demo.options)
    assert predicted["labels"] == {"exact": predicted["n"]}
    assert predicted["effects"][0]["after"] == pytest.approx(score("demo-widened", db=demo.db).metrics["ndcg@10"])


def test_the_commands_that_it_names_work_as_printed(demo):
    explain, replay, serve = (
        shlex.split(line, comments=True)[1:] for line in demo.out.splitlines() if line.strip().startswith("ranktrace ")
    )
    assert "dropped by merge" in cli(*explain, **demo.options).stdout
    live = cli_json(*replay, **demo.options)
    assert live["labels"] == {"observed": live["n"]} and live["live"]["drifted"] == 0 and live["delta"] < 0
    assert serve == ["serve"]


def test_a_second_time_into_the_same_store_with_the_sdk_disabled(demo):
    first = score("demo", db=demo.db)
    done = cli("demo", "--db", demo.db, "--json", env=os.environ | {"OTEL_SDK_DISABLED": "true"})
    again = json.loads(done.stdout)["before"]
    assert again["run"] != first.run and again["metrics"] == pytest.approx(first.metrics)
    assert not os.path.exists(".ranktrace")


def test_a_store_that_cannot_be_used(tmp_path):
    (tmp_path / "traces.duckdb").touch()
    assert "is a folder" in cli("demo", "--db", tmp_path, code=2).stderr
    assert os.listdir(tmp_path) == ["traces.duckdb"]
