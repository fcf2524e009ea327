import contextlib

import pytest

from ranktrace_collector import open_store
from ranktrace_collector.segments.store import SegmentStore
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_collector.store import remote
from tests.seaweed import bucket, gateway  # noqa: F401


@pytest.fixture(autouse=True)
def no_inherited_tokens(monkeypatch):
    for name in (remote.READ_TOKEN, remote.INGEST_TOKEN):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "it's a store" / "traces.duckdb"


@pytest.fixture
def serve(db):
    """Starts a real collector on threads of this process, on a free loopback port."""
    with contextlib.ExitStack() as stack:
        yield lambda access=None, **options: stack.enter_context(serving(db, access or Access(), port=0, **options))


@pytest.fixture
def folder(tmp_path):
    return f"{tmp_path}/it's [a] *shared* folder/"


@pytest.fixture(params=["file", "segments", "compacted"])
def anywhere(request, db, folder, monkeypatch):
    """For what a file does on arrival, and segments when read or compacted. The last compacts after every request."""
    if request.param == "compacted":
        commit = SegmentStore.commit
        monkeypatch.setattr(SegmentStore, "commit", lambda self, got: (commit(self, got), self.compact(0))[0])
    return db if request.param == "file" else folder


@pytest.fixture(params=["file", "remote", "folder", pytest.param("bucket", marks=pytest.mark.isolated)])
def store(request, db, serve):
    """Each kind of store, for the one contract suite."""
    kind = request.param
    place = db if kind == "file" else serve().url if kind == "remote" else request.getfixturevalue(kind)
    with open_store(place, create=True) as opened:
        yield opened
