"""What holds of every page that links lead to, in each kind of store: its commands run, and it fits a phone."""

import contextlib
import html
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from ranktrace_cli.main import COMMANDS
from ranktrace_evaluation import evaluate
from ranktrace_evaluation.runner import target
from ranktrace_experiments.sweeps.record import SweepRun
from ranktrace_replay import attribute, suggest
from tests.dashboard import faulty, pipelines, test_finding_things, test_what_if
from tests.dashboard.conftest import explorer
from tests.dashboard.test_pages import BROWSER, text
from tests.dashboard.test_what_if import SEARCH, commands, queries
from tests.evaluation.commands import cli
from tests.experiments.swept import BM25, four_pipelines, store_sweep

PHONE = {"width": 390, "height": 800}
TOKENS = {"read_token": "for-reading", "ingest_token": "for-writing"}

# The two charts of a pipeline are wider than a phone by design, and scroll.
OFF_SCREEN = """(page) => {
  document.body.replaceWith(new DOMParser().parseFromString(page, "text/html").body);
  for (const folded of document.querySelectorAll("details")) folded.open = true;
  return [document.documentElement, ...document.querySelectorAll("body *:not(svg *)")]
    .filter((each) => !each.closest(".flow, :has(> .graph)") && each.checkVisibility())
    .filter((each) => {
      const { left, right } = each.getBoundingClientRect();
      const scrolls = each.matches("html, .scroll, .card, pre") && each.scrollWidth > each.clientWidth + 1;
      return scrolls || left < 0 || right > innerWidth;
    })
    .map((each) => `${each.tagName} ${each.textContent.trim().slice(0, 60)}`)
    .slice(0, 3);
}"""


def crawled(server, *starts):
    """Every page that links lead to, but only one of each kind for a run, a trace, a document or a query."""
    seen, waiting = set(), ["/", *starts]
    while waiting:
        page = server.get(address := waiting.pop(), headers=BROWSER, follow_redirects=True)
        # A document's page offers to look in the other stores, which may lack it.
        may_refuse = address in starts or re.match(r"/document.*db=", address)
        assert page.status_code in ((200, 400, 404) if may_refuse else (200,)), address
        assert "unsafe" not in page.headers["content-security-policy"]
        yield page
        for link in map(html.unescape, re.findall(r'<a [^>]*href="(/(?!openapi|api/)[^"]*)"', page.text)):
            kind = re.sub(r"(?<=/traces/)\w+|(?<=/runs/)\w+|(?<!pipeline)(?<!db)=[^&]*", "", link)
            if kind not in seen:
                seen.add(kind)
                waiting.append(link)


def judged_traffic(db):
    """A service with a fault, and one whose replays are inferred. Gives a judged search of the latter."""
    faulty.send(db, faulty.searches(20, service="it's a $hop"))
    with pipelines.recording("wiki") as traces:
        for query in queries():
            test_what_if.search(query["text"])
    trace = faulty.send(db, traces)[0].id
    with explorer(db) as server:
        server.post(f"/api/v1/traces/{trace}/judgments", json={"document": "d1", "grade": 1}).raise_for_status()
        Path("judgments.json").write_bytes(server.get("/api/v1/judgments").content)
    return [f"/what-if?trace={trace}&without=hide{named}" for named in ("", f"&callable={SEARCH}")]


@contextlib.contextmanager
def empty():
    with explorer(Path("new store.duckdb"), **TOKENS) as server:
        yield server, [], {"demo"}


@contextlib.contextmanager
def demo(made):
    with explorer(Path(shutil.copy(made, "demo.duckdb"))) as server:
        starts = ["/what-if?run=demo&set=merge.k=30", "/find?q=the", "/find?q=nowhere", "/runs/nowhere"]
        yield server, starts, {"diagnose", "attribute", "suggest"}


@contextlib.contextmanager
def production(read_only=False):
    starts = judged_traffic(db := Path("a store.duckdb"))
    starts += [f"/?callable={SEARCH}&dataset=judgments.json", f"/production?service=wiki&callable={SEARCH}"]
    starts += ["/?callable=app.search&dataset=x"]
    with explorer(db, read_only=read_only, **({} if read_only else TOKENS)) as server:
        changes = set() if read_only else {"evaluate", "diagnose"}
        yield server, starts, {"replay --query --live --callable", *changes}


def read_only():
    return production(read_only=True)


@contextlib.contextmanager
def second():
    """The first store has the long names. All that has a command is in the second."""
    with pipelines.recording(f"shop{pipelines.MARKUP}") as traces:
        pipelines.markup(pipelines.MARKUP)
        test_finding_things.shop(test_finding_things.ASKED["cats"])
    faulty.send(first := Path("first.duckdb"), traces)
    dataset = [{**query, "metadata": {"kind": "ab"[n % 2] * 60}} for n, query in enumerate(queries("t5", n=4))]
    old, new = (evaluate(test_finding_things.shop, dataset=dataset, name=end * 80, db=first).run for end in "ab")

    starts = judged_traffic(db := Path("it's another.duckdb"))
    four_pipelines(db)
    unjudged = evaluate(SEARCH, dataset=[{"id": "q", "text": "a"}], include_unjudged=True, db=db).run
    store_sweep(db, "unjudged", [SweepRun(unjudged, "shop", "bm25", (BM25,))])
    named, unnamed = (evaluate(each, dataset=queries(), db=db).run for each in (SEARCH, test_what_if.search))
    for each in (named, unnamed):
        attribute(each, metric="mrr@10", db=db)
    suggest(named, db=db)
    starts += [f"/what-if?run={each}&without=hide" for each in (named, unnamed, f"{unnamed}&callable={SEARCH}")]
    starts += [f"/what-if?run={unjudged}&without=hide&metric=mrr@10", f"/what-if?run={named}&metric=faithfulness"]
    starts += ["/production?service=wiki", f"/runs/{unjudged}", f"/runs/{old}", f"/runs/{old}/queries"]
    starts += [f"/what-if?run={old}", f"/compare?baseline={old}&candidate={new}"]
    with explorer(first, db) as server:
        starts += [f"/sweeps/{each['sweep']}" for each in server.api("/sweeps")["sweeps"]]
        wanted = {"evaluate", "diagnose", "attribute", "suggest", "attribute --live", "attribute --live --callable"}
        wanted |= {"replay --live", "replay --audit", "replay --live --callable", "replay --query --live --callable"}
        yield server, starts, wanted


@dataclass
class Crawl:
    folder: Path
    pages: list
    wanted: set
    """The kinds of command that its pages must print."""


@contextlib.contextmanager
def working_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        # A command runs in a process that did not make the runs.
        patch.setattr(target, "_in_process", {})
        yield


@pytest.fixture(scope="module", params=[empty, demo, production, read_only, second])
def crawl(request, tmp_path_factory):
    """Its server goes on, as it does while a user runs a command."""
    given = request.getfixturevalue("demo_store")[:1] if request.param is demo else ()
    with contextlib.ExitStack() as stack:
        with working_in(folder := tmp_path_factory.mktemp("crawl")):
            server, starts, wanted = stack.enter_context(request.param(*given))
            server.auth = "", TOKENS["read_token"]
            pages = list(crawled(server, *starts))
        yield Crawl(folder, pages, wanted)


def run(command):
    _, verb, *words = shlex.split(command)
    if verb == "demo":
        # It is slow, and `demo_store` runs it.
        assert words == ["--db", "new store.duckdb"]
    else:
        # `diagnose` exits with 1 while another fault stands.
        cli(verb, *words, code=(0, 1) if verb == "diagnose" else 0)


def shape(command):
    """Commands are alike if they differ only in their metric and in their other options' values, but for the store."""
    _, verb, *words = shlex.split(command)
    options = frozenset(word for word in words if word.startswith("--")) - {"--metric"}
    return verb, words[0], options, words[words.index("--db") + 1]


def test_every_command_runs_as_printed(crawl):
    printed = [command for page in crawl.pages for command in commands(page)]
    kinds = {
        " ".join([words[1], *(flag for flag in ("--query", "--live", "--audit", "--callable") if flag in words)])
        for words in map(shlex.split, printed)
    }
    assert kinds >= crawl.wanted
    with working_in(crawl.folder):
        for command in {shape(each): each for each in printed}.values():
            run(command)


def test_no_command_or_placeholder_hides_in_a_sentence(crawl):
    unmarked = re.compile(rf"`|\branktrace (?:{'|'.join(COMMANDS)})\b")
    placeholder = re.compile(r"(?:--[a-z-]+|\branktrace [a-z]+) [A-Z]{3,}\b")
    for page in crawl.pages:
        sentences = re.sub(r"<(code|script)\b.*?</\1>|<[^>]*>", "\n", page.text, flags=re.S)
        assert not unmarked.findall(sentences) and not placeholder.findall(text(page)), page.url


def test_nothing_is_off_a_phone_s_screen(crawl, page, serve, tmp_path):
    # One page gives the style sheet, and the others take its place: loading each would take far longer.
    page.set_viewport_size(PHONE)
    page.goto(f"{serve(tmp_path / 'style.duckdb').base_url}/api")
    off = {str(each.url): found for each in crawl.pages if (found := page.evaluate(OFF_SCREEN, each.text))}
    assert not off
