"""Production's figures when there are too many searches to read."""

from ranktrace_collector import open_store, sampling
from tests.collector.samples import START_MS, put, traffic


def totals(result):
    return {each["name"]: each for each in result["calls"] if each["start_ms"] is None}


def test_counts_are_exact_and_the_sample_follows_searches_and_not_time(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "FEW", 300)
    server = serve(tmp_path / "busy.duckdb")
    with open_store(server.db) as opened:
        put(opened, *traffic(range(0, 1_200_000, 2_000)), *traffic([61_001] * 500, lane="c"))
        put(opened, *traffic([7], 0, lane=""), *traffic([130_001] * 99, 2))
    result = server.api("/production")
    root, lane = totals(result)[None], totals(result)["bm25"]
    assert (root["calls"], root["empty"], root["short"], root["usual_length"]) == (1200, 1, 99, 4)
    assert (lane["calls"], lane["empty"], lane["short"], lane["sampled"]) == (1200, 1, 500, 200)
    steps = [each for each in result["calls"] if each["name"] is None and each["start_ms"] is not None]
    assert [(each["empty"], each["short"]) for each in steps] == [(1, 0), (0, 0), (0, 99)] + [(0, 0)] * 17
    assert sum(each["sampled"] for each in steps) == result["sampled"] == 200
    low, high = lane["intervals"]["delivered"]
    assert high - low < 0.15 and low < (600 * 4 + 500 + 99 * 2) / (1100 * 4 + 99 * 2) < high
    assert result["summary"].endswith("none failed and 1 came back empty.")
    assert [each["id"][:12] for each in server.api("/searches", show="empty")["traces"]] == [f"{START_MS + 7:012x}"]
    assert f"({low:.1%} to {high:.1%})" in server.get("/production").text


def test_the_pages_select_by_version(serve, tmp_path):
    server = serve(tmp_path / "releases.duckdb")
    old = traffic(range(3), 0, labels={"version": "<1>", "index": "a"})
    with open_store(server.db) as opened:
        put(opened, *old, *traffic(range(10**9, 10**9 + 5), labels={"version": "2", "index": "a"}))
    for version, searches, empty in [("<1>", 3, 3), ("2", 5, 0), ("index=a", 8, 3), ("", 8, 3)]:
        calls = totals(server.api("/production", version=version, window="all"))
        assert (calls[None]["calls"], calls["top"]["calls"], calls[None]["empty"]) == (searches, searches, empty)
    listed = server.api("/searches", version="<1>")["traces"]
    assert [each["id"] for each in listed] == [each.id for each in reversed(old)]
    for path in ("/production", "/searches"):
        page = server.get(path, params={"version": "<1>"}).text
        assert '<option value="&lt;1&gt;" selected>' in page and '<option value="index=a" >' in page
    refused = server.get("/api/v1/production", params={"version": "3"})
    assert refused.status_code == 404 and "2, <1>, index=a" in refused.json()["message"]
