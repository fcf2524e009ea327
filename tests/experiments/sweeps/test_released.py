"""A sweep that the first release stored opens whole, and replays live.

`released/` has what that release wrote for the `orchard` data: the store, `tradeoffs --json`, and the notes and recipes
in the state folder, where the project's path now reads FOLDER. Its pipelines are `[[a, own], rrf]` and `[a]`.
"""

import gzip
import json
from pathlib import Path

import pytest

from ranktrace_evaluation.files import state_folder
from tests.experiments.orchard import DOCUMENTS, calls, orchard  # noqa: F401
from tests.stored.test_released_formats import as_then
from tests.support import cli, cli_json

RELEASED = Path(__file__).with_name("released")
HYBRID, DB = "a + own > rrf", ("--db", "traces.duckdb")


@pytest.fixture(autouse=True)
def released(orchard):  # noqa: F811
    Path("traces.duckdb").write_bytes(gzip.decompress((RELEASED / "traces.duckdb.gz").read_bytes()))
    for file in RELEASED.glob("*/*.json"):
        copy = state_folder() / file.relative_to(RELEASED)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(file.read_text().replace("FOLDER", Path.cwd().as_posix()))


def test_its_tradeoffs_are_what_they_were():
    then = json.loads((RELEASED / "tradeoffs.json").read_text())
    assert as_then(cli_json("tradeoffs", "shop", *DB), then) == then


def test_it_replays_live_though_the_module_on_record_is_gone():
    live = cli_json("replay", HYBRID, "--set", "own.k=7", "--live", *DB)
    assert live["labels"]["observed"] == 4
    assert {len(query["ranking"]) for query in live["queries"]} == {len(DOCUMENTS)}
    assert calls()["search"] == 4 + 4 + 3, "unchanged, changed, and the checks of reuse"


def test_a_recipe_that_was_deleted_is_named_as_the_cause():
    for file in (state_folder() / "pipelines").iterdir():
        file.unlink()
    assert "Run its sweep again" in cli("replay", HYBRID, "--set", "own.k=7", "--live", *DB, code=2).stderr
