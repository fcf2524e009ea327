import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace import _settings
from ranktrace._redaction import Redactor
from ranktrace_collector import open_store
from ranktrace_collector.store import deletion
from ranktrace_collector.store.interface import Retention
from ranktrace_evaluation import InputError, evaluate, report, retries, score
from ranktrace_evaluation.runner import attempts, writer
from ranktrace_evaluation.runs import load_run
from tests.support import eventually


def labelled(*texts):
    return [{"id": f"q{n}", "text": text, "relevant_doc_ids": [text]} for n, text in enumerate(texts)]


def spans():
    with open_store(None) as store:
        return sum(batch.num_rows for _, batch in store.dump(["spans"]))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@rt.operator("retrieve")
def echo(query):
    return [query]


def test_threads_overlap_and_nothing_crosses_between_queries(monkeypatch):
    monkeypatch.setattr(attempts, "_ROUND_PER_CALLER", 1)
    together = threading.Barrier(4, timeout=30)

    def search(query):
        together.wait()
        return echo(query)

    result = evaluate(search, dataset=labelled(*"abcdefgh"), concurrency=4)
    assert (result.failed, result.metrics["mrr@10"], result.operators[0].recall) == (0, 1, 1)
    assert report(result.run).queries["query"].to_pylist() == list("abcdefgh")


def test_async_calls_overlap_on_one_loop_and_an_exit_ends_only_its_own():
    together, loops = asyncio.Barrier(3), set()

    async def search(query):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(together.wait(), 30)
        return sys.exit(1) if query == "a" else echo(query)

    result = evaluate(search, dataset=labelled(*"abcdef"), concurrency=3)
    assert ([failure.query_id for failure in result.failures], len(loops)) == (["q0"], 1)
    assert result.metrics["mrr@10"] == pytest.approx(5 / 6)


HANGS = """
import ctypes, os, subprocess, sys
import ranktrace as rt

rt.configure(redact=rt.Redaction(id_key="key"))

def search(query):
    print("searching")
    if query == "patient-hangs":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        with open("pids", "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
        ctypes.PyDLL(None).sleep(100)  # Holds the interpreter's lock.
    if query == "patient-dies":
        os._exit(3)
    return [query]
"""


def test_a_named_callable_is_killed_with_its_children_and_the_run_goes_on(capfd):
    Path("hangs.py").write_text(HANGS)
    texts = ("patient-1", "patient-hangs", "patient-dies", "patient-2")
    result = evaluate("hangs:search", dataset=labelled(*texts), timeout=2, concurrency=2)
    assert [(each.query_id, each.error) for each in result.failures] == [
        ("q1", "timed out after 2 s"),
        ("q2", "its process exited with code 3"),
    ]
    assert result.metrics["mrr@10"] == 0.5
    eventually(lambda: not any(map(is_running, Path("pids").read_text().split())), 60)
    assert "hangs" not in sys.modules
    printed = capfd.readouterr()
    assert (printed.out, "searching" in printed.err) == ("", True)
    with open_store(None) as store:
        assert "patient" not in repr([query.judgments for query in load_run(store, result.run).queries])


def test_a_worker_keeps_to_this_process_s_redaction_and_reports_a_bad_import(monkeypatch):
    monkeypatch.setattr(_settings, "settings", _settings.Settings(redactor=Redactor(rt.Redaction(patterns=["acme"]))))
    Path("plain.py").write_text("import ranktrace\nranktrace.configure(service='s')\ndef search(query): return ['a']")
    result = evaluate("plain:search", dataset=labelled("about acme"), timeout=30)
    assert report(result.run).queries["query"].to_pylist() == ["about [redacted]"]
    with pytest.raises(InputError, match="has no 'find'"):
        evaluate("plain:find", dataset=labelled("a"), timeout=30)


def test_a_function_object_is_interrupted_or_else_abandoned_with_a_warning():
    release, stopped = threading.Event(), []

    async def never():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append("awaits")

    def search(query):
        if query == "spins":
            try:
                while True:
                    time.sleep(0.001)
            finally:
                stopped.append(query)
        if query == "blocks":
            release.wait(60)
        return never() if query == "awaits" else [query]

    result = evaluate(search, dataset=labelled("spins", "awaits", "blocks", "fine"), timeout=0.5)
    release.set()
    assert (stopped, result.failed, result.metrics["mrr@10"]) == (["spins", "awaits"], 3, 0.25)
    assert "timed out and could not be stopped" in result.warnings[1]


@pytest.mark.parametrize("late", ["the thread", "the watcher"])
def test_an_interruption_that_misses_its_call_goes_unheard(late, monkeypatch):
    """On a busy machine the thread may not have begun when time is up, or may have finished since."""
    heard, before, serve, wait = [], set(threading.enumerate()), attempts.ThreadWithTimeout._serve, attempts.wait
    monkeypatch.setattr(threading, "excepthook", heard.append)
    if late == "the thread":
        monkeypatch.setattr(attempts.ThreadWithTimeout, "_serve", lambda *given: time.sleep(0.1) or serve(*given))
    else:
        monkeypatch.setattr(attempts, "wait", lambda futures, _: wait(futures) and (time.sleep(0.1) or wait([], 0)))
    assert evaluate(lambda query: time.sleep(0.05) or [query], dataset=labelled("slow"), timeout=0.01).failed == 1
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
    assert heard == []


def test_retries_are_bounded_and_their_time_is_kept_apart(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_WAIT", 0.02)
    asked = []

    def search(query):
        asked.append(query)
        if query == "broken" or (query == "flaky" and asked.count(query) < 2):
            raise OSError("down")
        return None if query == "unreadable" else [query]

    result = evaluate(search, dataset=labelled("flaky", "broken", "unreadable", "fine"), retries=2)
    assert report(result.run).queries["attempts"].to_pylist() == [2, 3, 1, 1]
    assert (len(asked), result.failed, result.retried) == (7, 2, 2)
    assert result.timing_ms["retry"]["p50"] >= 40
    assert score(result.run) == result


def test_the_warm_up_is_scored_and_not_timed(monkeypatch):
    clock, offset = time.perf_counter_ns, [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock() + offset[0])

    @rt.operator("retrieve")
    def lane(query):
        offset[0] += 3600 * 10**9 * (query == "cold")
        return [query] if query == "cold" else []

    result = evaluate(lambda query: lane(query), dataset=labelled("cold", "warm"), warmup=1)
    assert (result.n, result.metrics["mrr@10"]) == (2, 0.5)
    assert max(result.latency_ms["p99"], result.operators[0].latency_ms["p99"]) < 600_000
    assert score(result.run) == result


def test_a_seed_fixes_each_query_whatever_came_before():
    def draws(dataset, seed):
        run = evaluate(lambda query: [str(random.random())], dataset=dataset, seed=seed).run
        return report(run).rankings["doc_id"].to_pylist()

    first, second = draws(labelled("a", "b"), 1)
    assert first != second
    assert draws(labelled("a", "b")[1:], 1) == [second] != draws(labelled("a", "b")[1:], 2)


KILLED = """
import os, signal

def search(query):
    with open("asked", "a") as file:
        file.write(query)
    if query == "d" and "SPARE" not in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return [query]
"""


def test_a_killed_run_resumes_even_after_the_store_swept_its_traces(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("killed.py").write_text(KILLED)
    script = (
        "from ranktrace_evaluation import evaluate; from ranktrace_evaluation.runner import writer; "
        "writer._BATCH_TRACES = 2; "
        f"evaluate('killed.py:search', dataset={labelled(*'abcde')})"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == -signal.SIGKILL
    assert spans() == 2
    monkeypatch.setattr(deletion, "_ABANDONED_MS", -60_000)
    with open_store(None) as store:
        assert (store.runs(), store.prune(Retention()).traces) == ([], 2)
    [checkpoint] = Path("state").rglob("*.checkpoint")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-5])
    monkeypatch.setenv("SPARE", "1")

    with pytest.raises(InputError, match="queries and judgments"):
        evaluate("killed.py:search", dataset=labelled(*"abcdx"), resume=True)
    result = evaluate("killed.py:search", dataset=labelled(*"abcde"), resume=True)
    assert (Path("asked").read_text(), result.metrics["mrr@10"], result.warnings) == ("abcd" + "cde", 1, ())
    assert (report(result.run).manifest.execution.resumed, spans(), checkpoint.exists()) == (2, 5, False)
    assert score(result.run) == result
    del sys.modules["killed"]


def test_ctrl_c_can_be_resumed_once_and_not_under_another_revision(monkeypatch):
    monkeypatch.setattr(writer, "_BATCH_TRACES", 1)
    asked = []

    def search(query):
        asked.append(query)
        if asked == ["a", "b"]:
            raise KeyboardInterrupt
        return [query]

    with pytest.raises(KeyboardInterrupt):
        evaluate(search, dataset=labelled("a", "b"))
    with pytest.raises(InputError, match="revisions changed"):
        evaluate(search, dataset=labelled("a", "b"), revisions={"index": "2"}, resume=True)
    assert score(evaluate(search, dataset=labelled("a", "b"), resume=True).run).failed == 0
    assert asked == ["a", "b", "b"]
    assert "no interrupted run" in evaluate(search, dataset=labelled("a", "b"), resume=True).warnings[0]


def test_a_hung_worker_does_not_outlive_a_killed_run():
    Path("stuck.py").write_text(
        "import os, ctypes\ndef search(q):\n open('pid', 'w').write(str(os.getpid())); ctypes.PyDLL(None).sleep(100)"
    )
    script = f"from ranktrace_evaluation import evaluate; evaluate('stuck:search', dataset={labelled('a')}, timeout=2)"
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        eventually(lambda: Path("pid").exists() and Path("pid").read_text(), 60)
        os.kill(run.pid, signal.SIGKILL)
    eventually(lambda: not is_running(Path("pid").read_text()), 60)
