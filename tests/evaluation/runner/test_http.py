import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ranktrace_evaluation import InputError, evaluate, report
from ranktrace_evaluation.runner import http as calling
from tests.support import cli_json

ONE = [{"id": "q1", "text": " wool socks\n", "relevant_doc_ids": ["a"], "filters": {"year": 2020}}]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.seen.append((json.loads(self.rfile.read(int(self.headers["content-length"]))), self.headers))
        status, reply, headers = server.replies[min(len(server.seen), len(server.replies)) - 1]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(OSError):
            while reply is None:
                self.wfile.write(b" ")
                time.sleep(0.02)
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/search"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "reply", [["b", "a"], {"documents": [{"id": "b"}, {"id": "a"}]}, {"results": [["b", 0.1], ["a", 0.9]]}]
)
def test_the_usual_replies_need_no_configuration(server, reply):
    server.replies = [(200, reply, {})]
    result = evaluate(server.url, dataset=ONE)
    assert (result.metrics["mrr@10"], result.warnings, list(result.timing_ms)) == (0.5, (), ["network"])
    assert server.seen[0][0] == {"query": " wool socks\n", "k": 10, "filters": {"year": 2020}}


def test_fields_and_headers_from_the_command_line_and_no_secret_is_kept(server):
    hits = [{"id": "row-1", "doc": {"sku": "a"}, "rank": {"bm25": 2.5}}]
    server.replies = [(200, {"hits": {"hits": hits}, "index_incomplete": True}, {})]
    Path("q.json").write_text(json.dumps(ONE))
    fields = ["query=search.text", "k=size", "results=hits.hits", "id=doc.sku", "score=rank.bm25"]
    url = server.url.replace("//", "//ada:opensesame@") + "?code=opensesame"
    options = [*(f"--field={field}" for field in fields), "--header", "X-Team: opensesame", "--cost-per-query", 0.002]
    result = cli_json("evaluate", url, "--queries", "q.json", "--k", 3, *options)
    body, headers = server.seen[0]
    assert (body["search"], body["size"], headers["x-team"]) == ({"text": " wool socks\n"}, 3, "opensesame")
    found = report(result["run"])
    assert found.rankings.select(["doc_id", "score"]).to_pylist() == [{"doc_id": "a", "score": 2.5}]
    assert (found.manifest.target, found.manifest.index_incomplete, result["cost_per_1000"]) == (server.url, True, 2)
    assert not [file for file in Path().rglob("*") if file.is_file() and b"opensesame" in file.read_bytes()]


def test_retry_after_is_honoured_and_times_are_kept_apart(server):
    server.replies = [(429, {}, {"Retry-After": "1"}), (200, ["a"], {"Server-Timing": "db;dur=0.01, total;dur=0.05"})]
    result = evaluate(server.url, dataset=ONE, retries=3, concurrency=2)
    times = {part: spread["p50"] for part, spread in result.timing_ms.items()}
    assert (result.failed, len(server.seen), times["server"]) == (0, 2, 0.05)
    assert times["retry"] >= 1000
    assert 0 < times["network"] < result.latency_ms["p50"]


@pytest.mark.parametrize(
    ("status", "reply", "tries", "message"),
    [
        (503, {}, 2, "answered 503"),
        (401, {}, 1, "answered 401"),
        (307, {}, 1, "answered 307"),
        (200, None, 2, "timed out after 1 s"),
        (200, b"<html>", 1, "not JSON"),
        (200, b" " * 2000, 1, "the reply is over"),
        (200, {"hits": []}, 1, "--field results="),
        (200, [{"sku": "a"}], 1, "--field id="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_fails_its_query_and_only_a_passing_fault_is_retried(
    server, monkeypatch, status, reply, tries, message
):
    monkeypatch.setattr(calling, "MAX_REPLY_BYTES", 1000)
    server.replies = [(status, reply, {"Location": server.url})]
    [failure] = evaluate(server.url, dataset=ONE, retries=1, timeout=1 if reply is None else None).failures
    assert message in failure.error
    assert len(server.seen) == tries


@pytest.mark.parametrize(
    "options", [{"fields": {"size": "n"}}, {"fields": {"k": "query"}}, {"headers": {"X-Key": "opensesame\r\nX: y"}}]
)
def test_bad_settings_are_refused_before_any_request(server, options):
    with pytest.raises(InputError) as refusal:
        evaluate(server.url, dataset=ONE, **options)
    assert (server.seen, "opensesame" in str(refusal.value), list(Path().iterdir())) == ([], False, [])
