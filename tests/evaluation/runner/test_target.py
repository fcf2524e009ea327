import dataclasses
import functools
import json
import sys
from pathlib import Path

import pytest

from ranktrace._session import Session
from ranktrace_collector import open_store
from ranktrace_evaluation import InputError, evaluate
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.runner.target import Target, _in_process, live_setup
from ranktrace_evaluation.runs import load_run


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("function", "k", "expected"),
    [
        (lambda q: 0, None, (("text",), {})),
        (lambda q, k=7: 0, None, (("text",), {})),
        (lambda q, k=7: 0, 3, (("text",), {"k": 3})),
        (lambda q, k: 0, None, (("text",), {"k": 10})),
        (lambda q, filters=None, *, query_id: 0, None, (("text",), {"filters": {"year": 2020}, "query_id": "q1"})),
        (lambda *, question: 0, None, ((), {"question": "text"})),
        (lambda query_id, text: 0, None, ((), {"query_id": "q1", "text": "text"})),
        (lambda query_id: 0, None, ((), {"query_id": "q1"})),
        (lambda *args, **options: 0, 3, (("text",), {"k": 3})),
        (functools.partial(lambda index, q, k: 0, None, k=5), None, (("text",), {})),
    ],
)
def test_a_callable_gets_what_its_signature_asks(function, k, expected):
    assert Target.load(function, k=k).arguments(Query("q1", "text", filters={"year": 2020})) == expected


@pytest.mark.parametrize(
    "spec",
    ["shop.app:engine.search", "shop/app.py:engine.search", "scripts/my-app.py:search", "scripts/json.py:search"],
)
def test_modules_files_and_attributes(spec):
    write("shop/__init__.py", "")
    write("shop/data.py", "IDS = ['a']")
    write("shop/app.py", "from .data import IDS\nclass Engine:\n def search(self, q): return IDS\nengine = Engine()")
    write("scripts/beside.py", "IDS = ['a']")
    for name in ("my-app", "json"):
        write(f"scripts/{name}.py", "from beside import IDS\ndef search(q): return IDS")
    assert Target.load(spec).function("q") == ["a"]
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "app", "MODULE:CALLABLE"),
        ("", "other.py:search", "no file"),
        ("", "other.inner:search", "no module 'other.inner'"),
        ("def find(q): ...", "app:search", "has no 'search'. Name one of: find"),
        ("search = 3", "app:search", "cannot be called"),
        ("import not_installed", "app:search", r"app.py, line 1: No module named 'not_installed'. Install"),
        ("\n1 / 0", "app.py:search", r"ZeroDivisionError at .*app.py, line 2"),
        ("def (", "app:search", r"SyntaxError.*app.py, line 1"),
        ("import sys; sys.exit(0)", "app:search", "__main__"),
    ],
)
def test_every_import_failure_is_one_message(source, spec, message):
    write("app.py", source)
    with pytest.raises(InputError, match=message):
        Target.load(spec)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Evaluated from another folder by a process that has since ended."""
    write("project/ids.txt", "a b c")
    write(
        "project/app.py", "import pathlib\ndef search(q, k=1): return pathlib.Path('ids.txt').read_text().split()[:k]"
    )
    rows = [
        {"id": f"q{n}", "text": text, "relevant_doc_ids": ["a"]} for n, text in enumerate(["ada@example.com", "two"])
    ]
    write("project/queries.jsonl", "\n".join(map(json.dumps, rows)))
    monkeypatch.chdir("project")
    evaluate("app:search", queries="queries.jsonl", k=2, db=tmp_path / "store.duckdb")
    monkeypatch.chdir(tmp_path)
    _in_process.clear()
    del sys.modules["app"]
    with open_store("store.duckdb") as store:
        return load_run(store, "search")


def test_live_setup_calls_the_same_code_in_the_same_way(run):
    reference, queries = live_setup(run)
    target = reference.load()
    assert queries["q0"].text == "ada@example.com" != run.queries[0].trace.query
    with Session() as session:
        assert target.record(session, queries["q0"]).ranking == run.queries[0].trace.ranking
    assert live_setup(run, callable=lambda q, k=9: [])[0].load().k == 2


def test_edited_or_deleted_queries_are_left_out(run):
    file = Path("project/queries.jsonl")
    file.write_text(file.read_text().replace("two", "three"))
    assert list(live_setup(run)[1]) == ["q0"]
    file.unlink()
    assert live_setup(run)[1] == {}
    assert live_setup(run, queries=[{"id": "q1", "text": "two"}])[1] == {"q1": Query("q1", "two")}


def test_the_store_alone_makes_nothing_imported_or_read(run, monkeypatch):
    foreign = dataclasses.replace(run, id="from-elsewhere")
    monkeypatch.chdir("project")
    assert (foreign.manifest["target"], Path(foreign.manifest["files"]["queries"]).exists()) == ("app:search", True)
    with pytest.raises(InputError, match="--callable"):
        live_setup(foreign)
    assert "app" not in sys.modules
    assert live_setup(foreign, callable=lambda q: [])[1] == {}


def test_a_callable_given_from_python_is_known_in_that_process():
    def search(query):
        return ["a"]

    evaluate(search, dataset=[{"id": "q1", "text": "one", "relevant_doc_ids": ["a"]}])
    with open_store(None) as store:
        reference, queries = live_setup(load_run(store, "search"))
    target = reference.load()
    assert (target.function, queries["q1"].text) == (search, "one")
