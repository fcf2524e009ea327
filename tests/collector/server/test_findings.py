"""When the findings of `/metrics` are worked out."""

import threading

import httpx

from ranktrace_collector import Unavailable
from ranktrace_collector.server import Access, FindingLabels, FindingShares, findings, serving
from tests.support import eventually

FOUND = FindingShares(7, 5, {FindingLabels("shop", "search", "check", "", "fault"): 0.5})


def scrape(running):
    lines = httpx.get(f"{running.url}/metrics", trust_env=False, timeout=60).raise_for_status().text.splitlines()
    return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines if line[0] != "#")}


def test_scrapes_neither_wait_for_slow_findings_nor_begin_more_of_them(monkeypatch):
    monkeypatch.setattr(findings, "DUTY", 1e-4)
    calls, finish = [], threading.Event()

    def diagnose(store):
        calls.append(store)
        finish.wait(120)
        return FOUND

    with serving("traces.duckdb", Access(), port=0, diagnose=diagnose) as running:
        httpx.get(f"{running.url}/healthz", trust_env=False).raise_for_status()
        assert not calls
        assert [scrape(running)["ranktrace_findings_timestamp_seconds"] for _ in range(3)] == [0, 0, 0]
        finish.set()
        eventually(lambda: scrape(running)["ranktrace_findings_searches"] == 7, 60)
        assert scrape(running)["ranktrace_findings_sampled_searches"] == 5
    assert calls == [running.collector.store]


def test_while_they_fail_the_last_ones_stand_with_their_time(monkeypatch, caplog):
    monkeypatch.setattr(findings, "DUTY", 1)
    answers = [FOUND]

    def diagnose(store):
        if not answers:
            raise Unavailable("the bucket is away")
        return answers.pop()

    with serving("traces.duckdb", Access(), port=0, diagnose=diagnose) as running:
        eventually(lambda: scrape(running)["ranktrace_findings_searches"] == 7, 60)
        before = scrape(running)
        eventually(lambda: scrape(running) and "the bucket is away" in caplog.text, 60)
        assert scrape(running) == before
