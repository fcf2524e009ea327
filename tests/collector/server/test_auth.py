"""Hosts, origins, tokens and --read-only. Collectors listen on loopback only; other addresses are tested unbound."""

import pytest

from ranktrace._errors import InputError
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_collector.server.auth import Access, Refusal
from ranktrace_collector.store import remote
from ranktrace_collector.store.interface import Deletion, Store
from tests.collector.samples import http, put, search, spool, stored


def send(running, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["content-type"] = "application/x-protobuf"
    return http(running, "POST", "/v1/traces", content=encode_request([search()]), headers=headers).status_code


def test_every_method_of_the_store_is_a_read_or_a_write():
    methods = {name for name in vars(Store) if not name.startswith("_")}
    assert methods - {"ingest", "traces"} | {"page"} == remote.READS | remote.STREAMS | remote.WRITES


def test_the_host_header_is_checked_on_routes_mounted_later_too(serve):
    running = serve(Access(allowed_hosts=("Traces.test",)), mount=lambda app: app.get("/page")(lambda: "shown"))
    assert running.url.startswith("http://127.0.0.1:")
    for host in ("localhost:1", "127.0.0.1", "[::1]:4318", "traces.test:80"):
        assert http(running, "GET", "/page", headers={"host": host}).json() == "shown"
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", ""):
        assert http(running, "GET", "/page", headers={"host": host}).status_code == send(running, host=host) == 403


def test_other_sites_cannot_write_and_get_no_cors(serve):
    running = serve()
    assert send(running, origin="http://other.test") == send(running, origin="null") == 403
    assert send(running, origin="http://127.0.0.1:1") == send(running, sec_fetch_site="same-site") == 403
    assert stored(running.collector.store) == []
    assert send(running, origin=running.url) == send(running, sec_fetch_site="same-origin") == 200
    headers = {"origin": "http://other.test", "access-control-request-method": "POST"}
    for answer in (http(running, m, p, headers=headers) for m, p in (("OPTIONS", "/v1/traces"), ("GET", "/metrics"))):
        assert not [name for name in answer.headers if name.startswith("access-control")]


def test_another_address_needs_both_tokens_or_the_opt_out():
    for host in ("0.0.0.0", "::", "", "collector.test"):
        with pytest.raises(InputError, match="RANKTRACE_READ_TOKEN and RANKTRACE_INGEST_TOKEN, or pass --no-auth"):
            Access(host)
    with pytest.raises(InputError, match="set RANKTRACE_READ_TOKEN,"):
        Access("0.0.0.0", ingest_token="in")
    Access("0.0.0.0", "in", "out").check("GET", "/", {"host": "any.test", "authorization": "Bearer out"})
    Access("0.0.0.0", read_token="out", read_only=True)
    unguarded = Access("0.0.0.0", no_auth=True)
    unguarded.check("GET", "/", {"host": "192.0.2.1:4318"})
    with pytest.raises(Refusal, match="--allow-host"):
        unguarded.check("GET", "/", {"host": "any.test"})


def test_one_token_sends_one_reads_and_both_change(serve, db, monkeypatch):
    running = serve(Access(ingest_token="in", read_token="out"))
    assert send(running) == send(running, authorization="Bearer out") == 401
    assert send(running, authorization="Bearer in") == 200
    assert http(running, "GET", "/metrics", headers={"authorization": "Bearer in"}).status_code == 401
    assert http(running, "GET", "/metrics", auth=("anyone", "out")).status_code == 200
    assert http(running, "GET", "/healthz").status_code == 200
    with pytest.raises(InputError, match="set RANKTRACE_READ_TOKEN"), open_store(running.url):
        pass
    with open_store(db) as store:  # Whoever may read the owner's key needs no token.
        put(store, search())
    monkeypatch.setenv(remote.READ_TOKEN, "out")
    with open_store(running.url) as store:
        assert len(stored(store)) == 2
        with pytest.raises(InputError, match="set RANKTRACE_INGEST_TOKEN"):
            store.delete(Deletion(documents=("a",)))
    monkeypatch.setenv(remote.INGEST_TOKEN, "in")
    with open_store(running.url) as store:
        assert store.delete(Deletion(documents=("a",))).traces == 2


def test_with_a_read_token_alone_the_store_s_own_user_can_still_write(serve, db):
    running = serve(Access(read_token="out"))
    assert send(running) == send(running, authorization="Bearer out") == 403
    spool(db, search())
    with open_store(db) as store:
        put(store, search())
        assert len(stored(store)) == 2


def test_read_only_changes_nothing(serve, db):
    with open_store(db, create=True) as store:
        put(store, trace := search())
    before, waiting = db.read_bytes(), spool(db, search())
    running = serve(Access(read_only=True))
    assert send(running) == 403
    with open_store(db) as store:
        assert stored(store) == [trace]
        with pytest.raises(InputError, match="--read-only"):
            store.delete(Deletion(documents=("a",)))
    assert waiting.exists()
    assert db.read_bytes() == before
