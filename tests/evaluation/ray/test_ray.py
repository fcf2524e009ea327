"""The commands of docs/ray.md on a real cluster of two nodes, against the same commands in one process."""

import contextlib
import functools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import pytest

import ranktrace as rt
from ranktrace_collector import open_store
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_collector.store import remote
from ranktrace_evaluation.ray import cluster as _cluster
from ranktrace_evaluation.ray.scheduling import RETRIES, answers, cause_of
from tests.evaluation.commands import cli, cli_json
from tests.evaluation.ray.project import QUERIES
from tests.experiments.orchard import config, mine, orchard  # noqa: F401
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

pytestmark = pytest.mark.isolated

EVALUATE = ("evaluate", "ray_shop:search", "--dataset", "queries.jsonl")
TIMINGS = ("latency_ms", "timing_ms")
OF_THE_RUN = ("run", "traces", *TIMINGS)


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(item, *keys) for key, item in value.items() if key not in keys}
    return [without(item, *keys) for item in value] if isinstance(value, list) else value


def twin(name="twin.duckdb"):
    """A copy of the store, since a live replay changes what later ones know."""
    return shutil.copy(".ranktrace/traces.duckdb", Path.cwd().parent / name)


def until(found, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_evaluate_gives_the_same_run_from_both_nodes(cluster, project, monkeypatch):
    alone = cli_json(*EVALUATE, "--name", "alone")
    Path(".env").write_text("SHOP_PASSWORD=1")
    monkeypatch.setenv("SHOP_KEY", "wanted")
    monkeypatch.setenv("SHOP_PASSWORD", "unwanted")
    monkeypatch.setenv("RANKTRACE_RAY_ENV", "SHOP_KEY")
    replies, original = [], _cluster.Cluster._replies
    monkeypatch.setattr(
        _cluster.Cluster, "_replies", lambda *given: (replies.append(each) or each for each in original(*given))
    )
    spread = cli_json(*EVALUATE, "--name", "spread", "--ray", cluster.address)

    assert (spread.pop("workers"), alone["n"], alone["failed"]) == (2, QUERIES, 1)
    assert without(spread, *OF_THE_RUN, "name") == without(alone, *OF_THE_RUN, "name")
    loads, searches = project("load"), project("search")
    assert sorted(load["node"] for load in loads) == sorted(cluster.nodes)
    assert {search["node"] for search in searches} == cluster.nodes
    assert sorted(search["query"] for search in searches) == sorted(f"q{number}" for number in range(QUERIES))
    for load in loads:
        assert not Path(load["folder"]).is_relative_to(Path.cwd())
        assert load["files"] == ["queries.jsonl", "ray_shelves.py", "ray_shop.py", "size.json"]
        assert load["keys"] == ["SHOP_KEY"]
    sent_back = pickle.dumps(replies)
    assert b"q7 [redacted]" in sent_back and b"order-" not in sent_back
    assert b"hash:" in sent_back and b"shop's key" not in sent_back

    Path("policy.yaml").write_text("checks: [{metric: latency_p50, max_increase: 1000%}]")
    verdict = cli_json("compare", "alone", "spread", "--policy", "policy.yaml", code=4)
    assert "timed under different conditions (Ray workers 0 and 2)" in " ".join(verdict["reasons"])
    assert cli_json("replay", "spread", "--without", "rerank", "--live")["live"]["drifted"] == 0


def test_offline_replay_of_a_file_store_is_the_same_and_sends_no_folder(cluster, project, monkeypatch):
    cli(*EVALUATE)
    # As under `uv run`, where Ray would of its own accord send the working folder, with .env and the store.
    uv = "ray._private.runtime_env.uv_runtime_env_hook"
    monkeypatch.setattr(f"{uv}._get_uv_run_cmdline", lambda: ["uv", "run", "ranktrace"])
    monkeypatch.setattr(f"{uv}.hook", lambda given: pytest.fail("Ray was about to send the folder"))
    command = ("replay", "search", "--without", "words", "--metric", "ndcg@5", "--metric", "mrr")
    alone = cli_json(*command)
    assert {"bounded", "not_replayable"} <= alone["labels"].keys()
    assert cli_json(*command, "--ray", cluster.address) == {**alone, "workers": 2}


def test_workers_read_a_collector_only_with_a_token_that_is_named(cluster, project, monkeypatch):
    cli(*EVALUATE)
    monkeypatch.setenv(remote.READ_TOKEN, "a token for reading")
    with serving(
        Path(".ranktrace/traces.duckdb").resolve(), Access(read_token="a token for reading"), port=0
    ) as server:
        command = ("attribute", "search", "--by", "parity", "--db", server.url)
        refusal = cli(*command, "--ray", cluster.address, code=2).stderr
        assert "answered 401" in refusal and "RANKTRACE_RAY_ENV" in refusal
        monkeypatch.setenv("RANKTRACE_RAY_ENV", remote.READ_TOKEN)
        assert cli_json(*command, "--ray", cluster.address) == {**cli_json(*command), "workers": 2}


@rt.operator("select", rule=rt.rules.TopK(rt.arg("k")))
def cut(query, hits, k=3):
    return hits[1 : k + 1] if query == "odd" else hits[:k]


def test_workers_read_segments_and_go_by_the_facts_of_all_of_them(cluster, monkeypatch):
    first = rt.operator("retrieve", name="first")(lambda query: list("abcdef"))
    search = rt.pipeline(name="search")(lambda query: cut(query, first(query)))
    for version, queries in {"sound": ["usual"] * 40, "flawed": ["usual"] * 40 + ["odd"]}.items():
        rt.configure("shop", db="traces.duckdb", version=version)
        for query in queries:
            search(query)
        assert rt.flush()
    cli("backup", "segments/", "--db", "traces.duckdb")
    command = ("replay", "--service", "shop", "--set", "cut.k=2", "--db", "segments/")
    # Only the workers meet the second version, and the search that breaks its rule.
    monkeypatch.setattr("ranktrace_replay.source.BATCH", 12)
    alone = cli_json(*command)
    assert alone["labels"] == {"not_replayable": 41, "exact": 40}
    sent, original = [], _cluster.Cluster.map
    monkeypatch.setattr(
        _cluster.Cluster, "map", lambda self, task, parts: original(self, task, (sent.append(p) or p for p in parts))
    )
    assert cli_json(*command, "--ray", cluster.address) == {**alone, "workers": 2}
    assert {(work.cases, work.partition.ids) for work in sent} == {(None, None)}

    # As if the folder were not a shared one, and the nodes had another by its name.
    with open_store(elsewhere := f"{Path.cwd()}/elsewhere/", create=True):
        monkeypatch.setattr("ranktrace_evaluation.ray.stores.located", lambda db: elsewhere)
    assert "must reach the same store" in cli(*command, "--ray", cluster.address, code=2).stderr


@pytest.mark.parametrize("db", ["segments/", "traces.duckdb"])
def test_diagnose_shares_out_the_pipelines(cluster, db):
    nothing = rt.operator("retrieve", name="nothing")(lambda query: [])
    search = rt.pipeline(name="search")(lambda query: nothing(query))
    for service in ("shop", "library"):
        rt.configure(service, db="traces.duckdb")
        for number in range(30):
            search(f"query {number}")
        assert rt.flush()
    cli("backup", "segments/", "--db", "traces.duckdb")
    alone = cli_json("diagnose", "--db", db, code=1)
    assert {each["service"] for each in alone["findings"]} == {"shop", "library"}
    spread = cli_json("diagnose", "--db", db, "--ray", cluster.address, code=1)
    assert spread.pop("workers") in (1, 2) and spread == alone


def test_killing_a_worker_in_a_live_replay_changes_nothing(cluster, project):
    cli(*EVALUATE)
    command, other = ("replay", "search", "--without", "meanings"), twin()
    alone = cli_json(*command, "--live", "--db", other)
    (project.folder / "q13").touch()

    def kill():
        try:
            os.kill(pid := until(lambda: project("paused"))[0]["pid"], signal.SIGKILL)
            until(lambda: not alive(pid))
        finally:
            (project.folder / "q13").unlink()

    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill)
        spread = cli_json(*command, "--live", "--ray", cluster.address)
        killed.result()
    assert spread == {**alone, "workers": 2}
    assert (spread["labels"], spread["live"]["searches"]) == ({"observed": QUERIES}, QUERIES)
    # Its partition had begun, so a finished query was run again.
    assert len({search["pid"] for search in project("search") if search["query"] == "q12"}) == 2
    assert {search["node"] for search in project("search")} == cluster.nodes
    assert len(project("load")) <= 3, "once for each worker, and for the one that took the dead one's place"
    learned = cli_json(*command)
    assert learned == cli_json(*command, "--db", other)
    assert learned["labels"]["exact"] == QUERIES - 1


def test_live_attribution_is_the_same_when_a_rule_is_withdrawn_on_the_way(cluster, project):
    cli("evaluate", "ray_shop:careless", "--dataset", "queries.jsonl")
    (project.folder / "drift q20").touch()
    command = ("attribute", "careless", "--live", "--by", "parity")
    alone = cli_json(*command, "--db", other := twin())
    assert "The rule of three is wrong" in alone["live"]["withdrawn"][0]
    assert alone["live"]["drift_at"] == {"meanings": 1}
    assert cli_json(*command, "--ray", cluster.address) == {**alone, "workers": 2}
    lessons = ("sql", "SELECT trace, call, received, output FROM learned ORDER BY ALL")
    assert cli_json(*lessons) == cli_json(*lessons, "--db", other)


def test_a_sweep_is_the_same_and_its_runs_replay_live(cluster, orchard, ray_home):  # noqa: F811
    stages = {"own": mine("retriever", k=5), "bm25": {"type": "bm25"}, "short": mine("shortest", "factory_rerank")}
    pipelines = [["own"], ["own", "short"], [["own", "bm25"], "rrf", "short"]]
    Path("sweep.yaml").write_text(json.dumps(config(pipelines, rrf={"type": "rrf"}, **stages)))
    alone = cli_json("sweep", "sweep.yaml", "--db", "alone.duckdb")
    Path("calls.log").unlink()
    spread = cli_json("sweep", "sweep.yaml", "--ray", cluster.address)

    assert spread["workers"] == 2
    assert without(spread["runs"], "run", *TIMINGS) == without(alone["runs"], "run", *TIMINGS)
    assert spread["runs"][1]["cached_calls"] == 4
    assert not Path("calls.log").exists()
    logs = ray_home.glob("ray/session_2*/runtime_resources/working_dir_files/*/calls.log")
    calls = Counter(word for log in logs for word in log.read_text().split())
    assert (calls["load"], calls["search"]) == (2, 4), "three pipelines share a stage, which each worker loads once"
    command = ("replay", spread["runs"][2]["run"], "--without", "bm25", "--live")
    other = twin(Path("twin.duckdb").resolve())
    assert cli_json(*command, "--ray", cluster.address) == {**cli_json(*command, "--db", other), "workers": 2}


def test_a_target_that_fails_to_load_on_a_node_is_bad_input(cluster, project):
    Path(".gitignore").write_text("size.json\n")
    refusal = cli(*EVALUATE, "--limit", "1", "--ray", cluster.address, code=2).stderr
    assert f"FileNotFoundError at {Path.cwd() / 'ray_shelves.py'}, line" in refusal
    assert "no hidden or ignored files" in refusal
    assert not Path(".ranktrace/traces.duckdb").exists()


def test_a_query_that_crashes_every_worker_ends_the_run(cluster, project):
    (project.folder / "crash q0").touch()
    assert "keeps dying" in cli(*EVALUATE, "--limit", "1", "--ray", cluster.address, code=2).stderr
    assert len(project("search")) == 1 + RETRIES


def test_a_worker_that_fails_to_start_is_tried_again_and_then_its_error_is_shown(cluster, tmp_path):
    class Actor:
        def __init__(self, failures):
            if len(list(tmp_path.iterdir())) < failures:
                (tmp_path / str(os.getpid())).touch()
                raise OSError("no such luck")

        def ready(self):
            pass

        def answer(self, partition):
            return {"double": 2 * partition}

    with _cluster.connected(_cluster.RaySettings.checked(cluster.address)):
        import ray

        assert [each["double"] for each in answers(lambda: ray.remote(Actor).remote(1), 1, [1, 2])] == [2, 4]
        with pytest.raises(ray.exceptions.RayActorError) as refused:
            list(answers(lambda: ray.remote(Actor).remote(99), 1, [1]))
        assert cause_of(refused.value) == "OSError: no such luck"
    assert len(list(tmp_path.iterdir())) == 2 + RETRIES


def test_other_versions_and_workers_that_fit_nowhere_are_refused(cluster, project, monkeypatch):
    command = (*EVALUATE, "--limit", "1", "--ray", cluster.address)
    with monkeypatch.context() as patch:
        patch.setattr("ray.__version__", "2.0.0")
        assert "Install the same versions of Ray and Python" in cli(*command, code=2).stderr
    with monkeypatch.context() as patch:
        patch.setenv("RANKTRACE_RAY_GPUS", "1")
        assert "no node of the Ray cluster has 1 CPU and 1 GPU free" in cli(*command, code=2).stderr
    monkeypatch.setattr(_cluster, "__version__", "0.0.1")
    assert 'pip install "ranktrace[ray]==0.0.1"' in cli(*command, code=2).stderr


def test_ctrl_c_leaves_nothing_of_a_local_cluster_and_the_run_resumes(cluster, project):
    def started():
        """By this test's commands, which alone have this variable."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found += [folder.name] if mark.encode() in (folder / "environ").read_bytes() else []
        return found

    mark, command = f"started by {os.getpid()}", [sys.executable, "-m", "ranktrace_cli", *EVALUATE, "--ray"]
    env = os.environ | {"SHOP_MARK": mark, "RANKTRACE_RAY_CPUS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
    (project.folder / "q31").mkdir()  # Removing a file would be a change to the project.
    # A shell starts a background job with Ctrl-C ignored, and its children inherit that.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    local = [*command, "local"]
    with subprocess.Popen(local, env=env, stdout=PIPE, stderr=PIPE, text=True, preexec_fn=heed) as process:
        try:
            worker = until(lambda: process.poll() or project("paused"))[0]["pid"]
            checkpoints = Path(os.environ["XDG_STATE_HOME"])
            until(lambda: any(b"q0 [redacted]" in path.read_bytes() for path in checkpoints.rglob("*.checkpoint")))
            assert len(started()) > 3
        finally:
            process.send_signal(signal.SIGINT)
            try:
                out, err = process.communicate(timeout=60)
            finally:
                process.kill()
    assert (process.returncode, out, "Traceback" in err) == (130, "", False)
    until(lambda: not started() and not alive(worker), 20)

    (project.folder / "q31").rmdir()
    done = subprocess.run(
        [*command, cluster.address, "--resume", "--json"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "Dataset" not in done.stderr
    assert [search["query"] for search in project("search")].count("q0") == 1
    assert without(json.loads(done.stdout), *OF_THE_RUN, "workers") == without(cli_json(*EVALUATE), *OF_THE_RUN)


def test_workers_match_passages(cluster, project):
    text = "Refunds take five working days."
    Path("handbook.py").write_text(f"def search(query):\n    return ['Call us on any weekday.', {text!r}]\n")
    Path("passages.jsonl").write_text(json.dumps({"query": "refund", "reference_contexts": [text]}))
    result = cli_json("evaluate", "handbook:search", "--dataset", "passages.jsonl", "--ray", cluster.address)
    assert result["metrics"]["mrr@10"] == 0.5
