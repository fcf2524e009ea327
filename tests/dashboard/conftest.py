import contextlib
import json
import os
import shutil
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
from filelock import FileLock

from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_collector.server import Access, serving
from ranktrace_dashboard.app import mount
from ranktrace_evaluation import evaluate
from tests.dashboard import pipelines
from tests.dashboard.pipelines import MARKUP
from tests.support import cli_json, require

QUIET = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic --disable-gpu "
    "--no-first-run"
)
PATIENCE_MS = 60_000


@contextlib.contextmanager
def explorer(db, *others, corpora=(), **access):
    """A client of a real collector with its explorer, on threads of this process."""
    read_only = access.get("read_only", False)
    added = partial(mount, db=str(db), others=list(map(str, others)), read_only=read_only, corpora=corpora)
    with (
        serving(db, Access(**access), port=0, mount=added) as running,
        httpx.Client(base_url=running.url, trust_env=False, verify=False, timeout=120) as client,
    ):
        client.db = db
        client.api = lambda path, **params: client.get(f"/api/v1{path}", params=params).raise_for_status().json()
        yield client


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *stores, **access: stack.enter_context(explorer(*stores, **access))


@pytest.fixture(scope="session")
def demo_store(tmp_path_factory):
    """A copy of the store that the first worker to need it has made, and what the command printed."""
    own = tmp_path_factory.getbasetemp()
    made = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared-demo"
    db, tour = made / "traces.duckdb", made / "tour.json"
    with FileLock(f"{made}.lock"):
        if not tour.exists():
            made.mkdir(exist_ok=True)
            tour.write_text(json.dumps(cli_json("demo", "--db", db, cwd=made)))
    return shutil.copytree(made, tmp_path_factory.mktemp("demo") / "store") / db.name, json.loads(tour.read_text())


@pytest.fixture(scope="module")
def demo(demo_store):
    """The explorer on what `ranktrace demo` leaves. Its `tour` is what that command printed."""
    db, tour = demo_store
    with explorer(db) as client:
        client.tour = tour
        yield client


@pytest.fixture(scope="session")
def odd_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    db = folder / "traces.duckdb"
    with pipelines.recording(f"shop{MARKUP}") as traces:
        pipelines.large("large")
        pipelines.markup(MARKUP)
        for query in ("holes", "nothing", "crash"):
            with contextlib.suppress(TimeoutError):
                pipelines.patchy(query)
    with open_store(db, create=True) as store:
        store.ingest(encode_request(traces, f"shop{MARKUP}"))
    queries = [
        {"id": f"{n}{MARKUP}", "text": MARKUP, "relevant_doc_ids": [MARKUP], "metadata": {MARKUP: f"{n % 2}{MARKUP}"}}
        for n in range(4)
    ]
    (dataset := folder / "queries.json").write_text(json.dumps({"queries": queries}))
    with contextlib.chdir(folder):
        runs = [evaluate(pipelines.markup, dataset=dataset, k=k, name=f"{k}{MARKUP}", db=db).run for k in (3, 2)]
    return db, {trace.query: trace.id for trace in traces}, runs


@pytest.fixture(scope="module")
def odd(odd_store, tmp_path_factory):
    """The explorer on the pipelines that are hard to draw. Its `traces` are ids by query."""
    db, traces, runs = odd_store
    # A copy, because tests add judgments.
    with explorer(shutil.copytree(db.parent, tmp_path_factory.mktemp("odd"), dirs_exist_ok=True) / db.name) as client:
        client.traces, client.runs = traces, runs
        yield client


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import expect, sync_playwright

    require(chromium := shutil.which("chromium"), "chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET.split(), timeout=2 * PATIENCE_MS)


@pytest.fixture
def page(browser, serve):
    """A tab. The test fails if `complaints` is not empty at its end: console errors, and requests to other hosts.

    It asks for `serve` so as to close before the test's servers do, since it may still be loading from one.
    """
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.complaints = complaints = []

        def requested(request):
            if urlsplit(request.url).scheme != "file" and urlsplit(request.url).hostname != "127.0.0.1":
                complaints.append(request.url)

        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        context.on("request", requested)
        yield page
    assert not complaints
