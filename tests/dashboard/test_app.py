"""Whatever tokens a collector has, no route lets a reader change the store."""

import re
import shutil
from functools import partial
from itertools import product

import pytest
from fastapi.routing import iter_route_contexts

from ranktrace._errors import InputError
from ranktrace._export.wire import encode_request
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access, Refusal
from ranktrace_collector.store import remote
from ranktrace_collector.store.interface import Deletion, Learned, Result, Retention, RunRecord, Selection
from ranktrace_collector.store.schema import TABLES
from ranktrace_dashboard.app import mount
from tests.collector.samples import http, rows, search

AS_READER = {"authorization": "Bearer out", remote.INGEST_HEADER: "out"}
METHODS = sorted({"open", "ingest", *remote.READS, *remote.STREAMS, *remote.WRITES})


def routes(app):
    """Each method and path of the real app, with a path for each method of the store."""
    for route in iter_route_contexts(app.routes):
        path = route.path or route.original_route.path
        for method, name in product(route.methods or ["GET"], METHODS if "{method}" in path else [""]):
            yield method, path.replace("{method}", name)


@pytest.fixture
def start(demo_store, tmp_path):
    db = shutil.copy(demo_store[0], tmp_path / "traces.duckdb")
    apps = []

    def added(app):
        mount(app, db=str(db))
        apps.append(app)

    return partial(serving, db, port=0, mount=added), apps


def contents(store):
    return {name: rows(store, f"SELECT count(*), sum(hash(r)) FROM {name} r") for name in TABLES}


@pytest.mark.parametrize("ingest_token", [None, "in"])
def test_no_route_lets_a_reader_change_the_store(start, ingest_token):
    served, apps = start
    with served(Access(ingest_token=ingest_token, read_token="out")) as running:
        store = running.collector.store
        run, trace = store.runs()[0].id, store.summaries(Selection(production=True), 1)[1][0].id
        store.put_result(Result("scope", "kind", "kept", {}))
        # Requests that would succeed if they were let through.
        arguments = {
            "add_run": [RunRecord("new", "new", 1), []],
            "discard_run": ["unpublished"],
            "add_learned": [[Learned(trace, "call", ["a"], ["a"], None)]],
            "put_result": [Result("scope", "kind", "new", {})],
            "delete_results": ["scope", "kind"],
            "delete": [Deletion(traces=(trace,))],
            "prune": [Retention(max_age_ms=0)],
            "sql": ["DELETE FROM spans"],
        }
        bodies = {name: ("application/json", remote.to_json(given)) for name, given in arguments.items()}
        bodies["judgments"] = "application/json", b'{"document": "a", "grade": 1}'
        bodies["traces"] = bodies["ingest"] = "application/x-protobuf", encode_request([search()])
        before, refused, answered = contents(store), set(), set()
        for method, path in routes(apps[0]):
            media, body = bodies.get(name := path.rpartition("/")[2], ("application/json", b"[]"))
            filled = re.sub(r"\{(\w+)\}", lambda found: {"trace": trace}.get(found[1], run), path)
            given = {"run": run, "set": "merge.k=30", "doc": "a", "id": "a", "baseline": run, "candidate": run}
            headers = {"content-type": media}
            ask = partial(http, running, method, filled, params=given, content=None if method == "GET" else body)
            assert ask(headers=headers).status_code in (401, 403) or path == "/healthz"
            status = ask(headers=headers | AS_READER).status_code
            (refused if status in (401, 403) else answered if status == 200 else set()).add(name)
        assert contents(store) == before
    assert refused == {"traces", "ingest", "judgments", *remote.WRITES}
    assert {"what-if", "replay", "compare", "production", "sql", "metrics"} <= answered


def test_no_combination_of_settings_lets_a_reader_change_the_store(start):
    """Other addresses than loopback are tested unbound."""
    served, apps = start
    with served(Access()):
        reads = {remote.PREFIX + name for name in ("open", *remote.READS, *remote.STREAMS)}
        changes = [each for each in routes(apps[0]) if each[0] not in ("GET", "HEAD") and each[1] not in reads]
    assert len(changes) == len(remote.WRITES) + 4
    either = (False, True)
    for host, ingest, read, no_auth, read_only in product(
        ("127.0.0.1", "0.0.0.0"), (None, "in", "out"), (None, "out"), either, either
    ):
        exposed = host == "0.0.0.0" and not no_auth and not (read and (ingest or read_only))
        if exposed or (read and read == ingest and not read_only):
            with pytest.raises(InputError, match="RANKTRACE_"):
                Access(host, ingest, read, no_auth, read_only=read_only)
            continue
        access = Access(host, ingest, read, no_auth, read_only=read_only)
        for (method, path), headers in product(changes, ({}, AS_READER) if read else ({},)):
            if read or ingest or read_only:
                with pytest.raises(Refusal):
                    access.check(method, path, {"host": "127.0.0.1", **headers})
            else:
                access.check(method, path, {"host": "127.0.0.1"})
