"""Production's figures when there are too many searches to read."""

import re

import pytest

from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store, queries
from tests.dashboard import pipelines

START_MS = 1_700_000_040_000


def test_a_sample_follows_each_step_and_is_read_again_only_where_searches_arrived(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "SAMPLE", 200)
    server = serve(tmp_path / "busy.duckdb")
    with pipelines.recording("shop") as traces:
        pipelines.patchy("holes")
        pipelines.patchy("nothing")

    def send(trace, seconds):
        copies = [trace._replace(id=f"{START_MS + round(1000 * second):012x}{1:020x}") for second in seconds]
        with open_store(server.db) as store:
            assert not store.ingest(encode_request(copies)).rejected

    def empty_shares(result):
        steps = [each for each in result["calls"] if each["name"] is None and each["start_ms"] is not None]
        assert sum(each["calls"] for each in steps) == result["sampled"]
        return [each["empty"] / each["calls"] for each in steps]

    send(traces[0], range(900))
    send(traces[1], range(900, 1200))
    first = server.api("/production")
    assert first["whole"]["searches"] == 1200 and 100 <= first["sampled"] <= 200
    assert empty_shares(first) == [0] * 15 + [1] * 5
    assert float(re.search(r"([\d.]+)% of a sample came back empty", first["summary"])[1]) == pytest.approx(25, abs=2)

    reads, read = [], queries._read_calls
    monkeypatch.setattr(queries, "_read_calls", lambda *given: reads.append(len(given[2])) or read(*given))
    assert server.api("/production")["calls"] == first["calls"]
    # Late arrivals, in the third minute.
    send(traces[1], [second + 0.5 for second in range(120, 180)])
    assert empty_shares(server.api("/production"))[:4] == [0, 0, pytest.approx(0.5, abs=0.1), 0]
    assert reads == [1]
