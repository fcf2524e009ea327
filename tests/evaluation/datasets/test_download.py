import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import Query, load_dataset, read_corpus

QUERIES = [{"_id": "q", "text": "text"}]
QRELS = [{"query-id": "q", "corpus-id": 1, "score": 2}]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for both BEIR's host and the Hugging Face hub."""
    files, requests, agents = {}, [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            agents.append(self.headers["User-Agent"])
            body = files.get(self.path.partition("?")[0], b"")
            self.send_response(302 if isinstance(body, str) else 200 if body else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            if isinstance(body, str):
                self.send_header("Location", body)
                self.send_header("X-Linked-Size", str(len(files[urlsplit(body).path])))
                body = b""
            self.send_header("Content-Length", str(len(body) + ("cut" in self.path)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        url = f"http://127.0.0.1:{http.server_port}"
        monkeypatch.setenv("RANKTRACE_BEIR_URL", url)
        monkeypatch.setenv("HF_ENDPOINT", f"{url}/hub")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=url, files=files, requests=requests, agents=agents)
        http.shutdown()


def archive(**more):
    members = {"tiny/queries.jsonl": json.dumps(QUERIES[0]), "tiny/qrels/test.tsv": "q\t1\t2\n", **more}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return buffer.getvalue()


def publish(server, repository, subsets, elsewhere=False):
    """With `elsewhere`, the hub redirects to another host for a file's content, as the real one does."""
    listing, branch = [], "refs%2Fconvert%2Fparquet"
    for (subset, split), shards in subsets.items():
        for number, rows in enumerate(shards):
            name, buffer = f"{subset}/{split}/{number:04}.parquet", io.BytesIO()
            pq.write_table(pa.Table.from_pylist(rows), buffer)
            server.files[f"/content/{name}"] = content = buffer.getvalue()
            moved = f"{server.url.replace('127.0.0.1', 'localhost')}/content/{name}"
            server.files[f"/hub/datasets/{repository}/resolve/{branch}/{name}"] = moved if elsewhere else content
            listing.append({"type": "file", "path": name, "size": len(content), "oid": "0" * 40})
    server.files[f"/hub/api/datasets/{repository}/tree/{branch}"] = json.dumps(listing).encode()


def written(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_beir_is_fetched_once_and_only_its_own_files_are_kept(server, tmp_path):
    server.files.update({"/tiny.zip": "/moved.zip", "/moved.zip": archive(**{"../corpus.jsonl": "x", "notes": "x"})})
    first = load_dataset("beir/tiny")
    assert (first.queries, first.judgments) == ((Query("q", "text"),), {"q": {"1": 2}})
    assert load_dataset("beir/tiny") == first
    assert server.requests == [("/tiny.zip", None), ("/moved.zip", None)]
    assert written(tmp_path) == ["queries.jsonl", "test.tsv"]


@pytest.mark.parametrize(
    ("name", "says"), [("absent", "answered 404. Check the name"), ("page", "not a whole zip"), ("cut", "Try again")]
)
def test_a_failed_download_leaves_nothing(server, tmp_path, name, says):
    server.files.update({"/page.zip": b"<html>", "/cut.zip": archive()})
    with pytest.raises(InputError, match=says):
        load_dataset(f"beir/{name}")
    assert not list((tmp_path / "cache/ranktrace/datasets/beir").iterdir())


@pytest.mark.parametrize("qrels_in", ["org/tiny", "org/tiny-qrels"])
def test_the_hub_layouts_of_mteb_and_beir(server, qrels_in):
    shards = [[{"_id": "1", "text": "one"}], [{"_id": "2", "text": "two"}]]
    repositories = {"org/tiny": {("queries", "queries"): [QUERIES], ("corpus", "corpus"): shards}}
    repositories.setdefault(qrels_in, {})["default", "test"] = [QRELS]
    for repository, subsets in repositories.items():
        publish(server, repository, subsets)
    dataset = load_dataset("hf://org/tiny")
    assert (dataset.queries, dataset.judgments) == ((Query("q", "text"),), {"q": {"1": 2}})
    assert [document.text for document in read_corpus(dataset.corpus)] == ["one", "two"]


def test_a_hub_dataset_with_judgments_inline_and_the_token_stays_with_the_hub(server):
    rows = [{"question": "text", "relevant_doc_ids": ["d"]}]
    publish(server, "org/golden", {("default", "train"): [rows]}, elsewhere=True)
    assert load_dataset("hf://datasets/org/golden", split="train").judgments == {"1": {"d": 1}}
    assert {(path.split("/")[1], token) for path, token in server.requests} == {
        ("hub", "Bearer made-up"),
        ("content", None),
    }
    with pytest.raises(InputError, match="it has: train"):
        load_dataset("hf://org/golden")


def test_the_hub_is_sent_no_telemetry(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.utils._headers.detect_agent", lambda: "some-agent")
    publish(server, "org/golden", {("default", "test"): [[{"question": "text", "relevant_doc_ids": ["d"]}]]})
    load_dataset("hf://org/golden")
    assert [agent for agent in server.agents if "agent/" in agent] == []
    assert not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY


@pytest.mark.parametrize(
    ("name", "says"), [("absent", "answered 404"), ("large", "only a part"), ("page", "could not be downloaded")]
)
def test_a_failed_download_from_the_hub_leaves_nothing(server, tmp_path, name, says):
    publish(server, "org/large", {("queries", "queries"): [QUERIES], ("corpus", "partial-corpus"): [QUERIES]})
    publish(server, "org/page", {("default", "test"): [QUERIES]})
    server.files.update({path: b"<html>" for path in server.files if "/page/resolve/" in path})
    with pytest.raises(InputError, match=says):
        load_dataset(f"hf://org/{name}")
    assert written(tmp_path) == []
