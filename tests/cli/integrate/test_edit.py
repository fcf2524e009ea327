"""What `apply` and `revert` do to files."""

import errno
import itertools
import os
import stat
from pathlib import Path

import pytest
import yaml

from ranktrace._errors import InputError
from ranktrace.testing import capture
from ranktrace_cli.integrate.apply import apply, edit, preview, revert
from ranktrace_cli.integrate.plan import plan
from ranktrace_cli.integrate.plan_file import PlannedFunction, PlannedOperator
from ranktrace_cli.project import Project
from tests.cli.samples import copy, sources

BM25 = PlannedOperator(function="app.py:bm25", name="bm25", kind="retrieve")
DEFINITION = "def bm25( query ):   # café\n\treturn [ ]\n"
DECORATED = '@rt.operator("retrieve")\n' + DEFINITION
IMPORT = "import ranktrace as rt\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", f"{IMPORT}\n\n"),
        ("#!/bin/python\n\n", f"#!/bin/python\n\n{IMPORT}\n\n"),
        ('"""Doc."""\n\n\n', f'"""Doc."""\n\n{IMPORT}\n\n'),
        ("from __future__ import annotations\n\n\n", f"from __future__ import annotations\n\n{IMPORT}\n\n"),
        ("import sys\nsys.path[:0] = 'x'\nimport y\n\n", f"import sys\nsys.path[:0] = 'x'\nimport y\n\n{IMPORT}\n"),
        (f"{IMPORT}import os\n", f"{IMPORT}import os\n"),
    ],
)
def test_the_import_goes_after_what_must_come_first(before, after):
    assert edit("app.py", (before + DEFINITION).encode(), [BM25], None).decode() == after + DECORATED


def test_the_import_precedes_a_definition_that_precedes_other_imports():
    edited = edit("app.py", f"{DEFINITION}{IMPORT}".encode(), [BM25], None).decode()
    assert edited == f"{IMPORT}\n\n{DECORATED}{IMPORT}"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("last_newline", [True, False])
@pytest.mark.parametrize(("encoding", "head"), [("utf-8", ""), ("utf-8-sig", ""), ("latin-1", "# coding: latin-1\n")])
def test_encoding_and_line_endings_stay(encoding, head, newline, last_newline):
    def saved(text):
        return (head + (text if last_newline else text.rstrip("\n"))).replace("\n", newline).encode(encoding)

    edited = edit("app.py", saved(f"import os\n\n{DEFINITION}"), [BM25], None)
    assert edited == saved(f"import os\n\n{IMPORT}\n{DECORATED}")


@pytest.mark.parametrize("clash", ["rt = 1", "import requests_toolbelt as rt", "def f(rt): pass"])
def test_a_name_that_is_taken_is_not_shadowed(clash):
    entry = BM25.model_copy(update={"rule": 'rt.rules.Prefix(limit=rt.arg("query"))  # why'})
    edited = edit("app.py", f"{clash}\n{DEFINITION}".encode(), [entry], None).decode()
    assert "import ranktrace\n" in edited
    assert '@ranktrace.operator("retrieve", rule=ranktrace.rules.Prefix(limit=ranktrace.arg("query")))\n' in edited


DECORATORS = """
import functools
from typing import overload

ROUTES = []
register = lambda function: ROUTES.append(function) or function

class Index:
    @staticmethod
    @functools.cache
    def words(query): return ["a"]

    @functools.lru_cache(maxsize=8)
    def vectors(self, query): return ["b"]

    @overload
    def join(self, a: list, b: list) -> list: ...
    def join(self, a, b): return a + b

index = Index()

@register
def search(query): return index.join(index.words(query), index.vectors(query))
"""


def test_routes_are_traced_and_so_are_cache_hits():
    kinds = {"words": "retrieve", "vectors": "retrieve", "join": "fuse"}
    entries = [PlannedOperator(function=f"app.py:Index.{name}", name=name, kind=kind) for name, kind in kinds.items()]
    edited = edit(
        "app.py", DECORATORS.encode(), [*entries, PlannedFunction(function="app.py:search", name="search")], None
    )
    assert edited.count(b"@rt.") == 4
    exec(edited, module := {})
    with capture() as searches:
        assert [module["ROUTES"][0]("q") for _ in range(2)] == [["a", "b"]] * 2
    assert [list(search.operators) for search in searches] == [list(kinds)] * 2
    assert module["Index"].words.cache_info().hits == 1


@pytest.fixture
def project():
    planned = Project(copy("classes"))
    plan(planned)
    return planned


def everything(project):
    return {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}


def rewrite(project, change):
    path = project.root / "ranktrace-plan.yaml"
    tree = yaml.safe_load(path.read_text())
    change(tree)
    path.write_text(yaml.safe_dump(tree))


def test_applying_and_reverting_twice_is_harmless_and_modes_stay(project):
    modes = {project.root / "kb/engine.py": 0o750, project.root / "kb/stages.py": 0o444}
    for path, mode in modes.items():
        path.chmod(mode)
    original = everything(project)
    assert apply(project).files == ("kb/engine.py", "kb/stages.py")
    applied = everything(project)
    assert apply(project).files == () and everything(project) == applied
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
    assert revert(project).files == ("kb/engine.py", "kb/stages.py")
    assert revert(project).files == () and everything(project) == original
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes


def test_a_file_that_leaves_the_plan_is_restored(project):
    original = sources(project.root)
    apply(project)
    rewrite(project, lambda tree: tree.update(operators=[e for e in tree["operators"] if "engine" in e["function"]]))
    assert apply(project).files == ("kb/stages.py",)
    assert sources(project.root)["kb/stages.py"] == original["kb/stages.py"]
    assert apply(project).files == () and revert(project).files == ("kb/engine.py",)
    assert sources(project.root) == original


@pytest.mark.parametrize("phase", [apply, revert])
@pytest.mark.parametrize(("call", "failing"), [("fsync", 0), ("fsync", 3), ("replace", 0), ("replace", 1)])
def test_a_failed_write_changes_nothing(project, monkeypatch, phase, call, failing):
    if phase is revert:
        apply(project)
    before, real, count = everything(project), getattr(os, call), itertools.count()

    def flaky(*arguments):
        if next(count) == failing + (phase is apply and call == "replace" and failing):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(os, call, flaky)
    with pytest.raises(InputError, match=r"No space left on device\. Nothing was changed"):
        phase(project)
    assert everything(project) == before


@pytest.mark.parametrize("phase", [apply, revert])
def test_an_apply_that_was_killed_half_way_can_be_finished_or_undone(project, phase):
    original = sources(project.root)
    apply(project)
    applied = sources(project.root)
    (project.root / "kb/stages.py").write_bytes(original["kb/stages.py"])
    phase(project)
    assert sources(project.root) == (applied if phase is apply else original)


@pytest.mark.parametrize(("applied", "phase"), [(False, apply), (True, apply), (True, revert)])
def test_later_edits_are_never_overwritten(project, applied, phase):
    if applied:
        apply(project)
    with (project.root / "kb/stages.py").open("a") as file:
        file.write("# mine\n")
    before = everything(project)
    with pytest.raises(InputError, match=r"kb/stages\.py (has )?changed"):
        phase(project)
    assert everything(project) == before


def test_an_edited_plan_is_replaced_only_by_force(project):
    plan(project)
    path = project.root / "ranktrace-plan.yaml"
    path.write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b"name: merge", b"name: union").replace(b"\n", b"\r\n")
    )
    with pytest.raises(InputError, match="has been edited"):
        plan(project)
    assert 'name="union"' in preview(project).diff
    assert 'name="union"' not in plan(project, force=True).diff


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": None}, "has no kind"),
        ({"unresolved": "Which?"}, "is unresolved"),
        ({"kind": "ranker"}, "operators 1 kind"),
        ({"knd": "fuse"}, "knd"),
        ({"name": "merge"}, "merge is there twice"),
        ({"name": "a#2"}, "without '#'"),
        ({"rule": "RRF"}, "write a rule as in code"),
        ({"rule": "rt.rules.TopK(limit=open('x'))"}, "is no rule"),
        ({"rule": 'rt.rules.Prefix(limit=rt.arg("k"))'}, "reads the argument 'k'"),
        ({"candidates": "hits"}, "as a lambda"),
        ({"function": "kb/stages.py:nothing"}, "has no function nothing"),
        ({"function": "kb/gone.py:bm25"}, "does not exist"),
        ({"function": "../outside.py:bm25"}, "outside the project"),
        ({"function": "link.py:bm25"}, "outside the project"),
        ({"function": "up/outside.py:bm25"}, "outside the project"),
        ({"function": "kb/../kb/stages.py:Retriever._best"}, "not a plain path"),
        ({"function": "env/library.py:bm25"}, "installed package"),
    ],
)
def test_a_plan_that_cannot_be_followed_changes_nothing(project, fields, message):
    outside = Path("outside.py").resolve()
    outside.write_text(DEFINITION)
    (project.root / "link.py").symlink_to(outside)
    (project.root / "up").symlink_to(outside.parent)
    (project.root / "env").mkdir()
    (project.root / "env/pyvenv.cfg").touch()
    (project.root / "env/library.py").write_text(DEFINITION)
    rewrite(project, lambda tree: tree["operators"][0].update(fields))
    before = everything(project)
    with pytest.raises(InputError, match=message):
        apply(project)
    assert everything(project) == before and outside.read_text() == DEFINITION


def test_a_project_that_is_already_decorated_needs_no_edit(project):
    names = [each["name"] for each in preview(project).operators]
    apply(project)
    with pytest.raises(InputError, match="already applied"):
        plan(project)
    (project.root / ".ranktrace/integration.json").unlink()
    again = plan(project)
    assert [each["name"] for each in again.operators] == names and again.diff == "" and len(again.pipelines) == 1
