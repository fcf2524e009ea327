import dataclasses

import pytest

from ranktrace_cli.main import COMMANDS
from tests.manual import json_shapes, reference
from tests.manual.json_page import RESULTS, describe
from tests.manual.parsing import flags
from tests.support import ROOT
from tests.surface import promises


@pytest.mark.parametrize("page", reference.GENERATED)
def test_a_generated_page_is_up_to_date(page):
    assert (ROOT / page).read_text(encoding="utf-8") == reference.text(page), "run: python -m tests.manual.reference"


@dataclasses.dataclass
class NewKey:
    n: int
    spread: float


@dataclasses.dataclass
class CommonKeyOfAnotherType:
    metrics: list[str]


@pytest.mark.parametrize(("result", "key"), [(NewKey, "spread"), (CommonKeyOfAnotherType, "metrics")])
def test_the_page_of_json_cannot_be_written_while_a_key_has_no_meaning(result, key):
    with pytest.raises(AssertionError, match=rf"\.{key} has no meaning"):
        list(describe(result, {}))


def test_every_command_that_prints_json_has_its_keys_listed():
    assert {name.split()[0] for name in RESULTS} == {name for name in COMMANDS if "--json" in flags(name)} - {"demo"}


def test_the_listed_keys_are_those_that_the_commands_print():
    """The surface's tests run the commands, and hold public.yaml to their output."""
    printed = promises.load()["json"]

    def keys(*kinds):
        return {each.name for kind in kinds for each in dataclasses.fields(kind) if "optional" not in each.metadata}

    listed = {f"{name} --json": keys(kind) for name, kind in RESULTS.items()} | {
        "validate --json": keys(json_shapes.ConfigValidation),
        "sweep --json": keys(RESULTS["sweep"], RESULTS["tradeoffs"]),
        "runs --json.runs": keys(json_shapes.ListedRun),
    }
    # The others are entered there by their class, and not by running them.
    ran = {name for name, members in printed.items() if name in listed and all(map(str.isidentifier, members))}
    assert ran >= {f"{name.split()[0]} --json" for name in RESULTS if RESULTS[name].__module__ == json_shapes.__name__}
    assert {name: listed[name] for name in ran} == {name: set(printed[name]) for name in ran}
