"""How `MODULE:CALLABLE` is read, found and imported."""

import sys
from pathlib import Path

import pytest

from ranktrace_evaluation import InputError
from ranktrace_evaluation.callables import CallableRef


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("text", "location", "name", "is_file"),
    [
        ("shop.app:Index.search", "shop.app", "Index.search", False),
        ("shop/app:search", "shop/app", "search", True),
        (r"C:\shop\app.py:search", r"C:\shop\app.py", "search", True),
    ],
)
def test_it_prints_as_it_was_written(text, location, name, is_file):
    ref = CallableRef.parse(text)
    assert (ref.location, ref.name, ref.is_file, str(ref)) == (location, name, is_file, text)


@pytest.mark.parametrize("text", ["app", "app:", ":search"])
def test_both_halves_are_needed(text):
    with pytest.raises(InputError, match="MODULE:CALLABLE"):
        CallableRef.parse(text)


def test_a_recipe_is_looked_up_in_the_top_level_package():
    ref = CallableRef.parse(f"shop.moved.recipes:pipeline_{'a' * 24}")
    assert (ref.location, ref.is_recipe) == ("shop", True)


def test_a_dotted_name_is_resolved():
    assert CallableRef.parse("pathlib:Path.exists").resolve(Path.cwd()) is Path.exists


def test_sources_are_found_without_running_them():
    Path("unrun").mkdir()
    files = [Path.cwd() / "unrun" / name for name in ("__init__.py", "app.py")]
    for file in files:
        file.write_text("raise SystemExit")
    assert CallableRef("unrun.app", "search").sources(Path.cwd()) == files
    assert CallableRef("unrun/app.py", "search").sources(Path.cwd()) == files[1:]
    assert CallableRef("unrun.absent.app", "search").sources(Path.cwd()) == []


def test_a_loaded_module_hides_the_folder_s_unless_that_is_preferred():
    (own := Path.cwd() / "pathlib.py").touch()
    ref = CallableRef("pathlib", "search")
    assert (own in ref.sources(Path.cwd()), ref.sources(Path.cwd(), prefer_folder=True)) == (False, [own])
