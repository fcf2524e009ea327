import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ranktrace_evaluation import evaluate
from ranktrace_integrations import haystack, langchain
from ranktrace_replay import replay
from ranktrace_replay.change import parse_settings
from tests.support import ROOT

EXAMPLES = ROOT / "examples" / "frameworks"
ROWS = re.findall(r"^\| `with_(\w+).py` \| `(.*?)` \| `(.*?)` \|$", (EXAMPLES / "README.md").read_text(), re.M)


@pytest.mark.parametrize(("name", "extra"), [row[:2] for row in ROWS])
def test_a_missing_framework_names_its_extra(monkeypatch, name, extra):
    module = {"langchain": "langchain_core", "llama_index": "llama_index.core", "openai_agents": "agents"}
    monkeypatch.setitem(sys.modules, module.get(name, name), None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install "ranktrace[{extra}]"')):
        importlib.import_module(f"ranktrace_integrations.{name}").instrument()
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("name", [row[0] for row in ROWS])
def test_an_integration_imports_nothing_of_ranktrace_but_the_sdk(name):
    code = f"import sys, ranktrace_integrations.{name}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {module.partition(".")[0] for module in loaded if module.startswith("ranktrace")}
    assert packages == {"ranktrace", "ranktrace_integrations"}


def test_a_rule_that_is_none_is_refused_at_once():
    with pytest.raises(TypeError, match=r"ranktrace\.rules"):
        langchain.instrument(rules={"acl": "predicate"})


def test_a_version_without_a_method_is_warned_of_and_still_runs(traces, monkeypatch, caplog):
    from haystack import Pipeline

    from tests.integrations.frameworks.haystack_app import App

    app = App(depth=5)
    plain = app.search("w1")
    monkeypatch.delattr(Pipeline, "_run_component_async")
    haystack.instrument()
    assert app.search("w1") == plain
    assert "does not know this version of haystack" in caplog.text
    assert [trace.ranking for trace in traces] == [None]


@pytest.mark.parametrize(("name", "flags"), [(row[0], row[2]) for row in ROWS])
def test_each_example_evaluates_and_replays(monkeypatch, name, flags):
    from llama_index.core import Settings

    monkeypatch.setattr(Settings, "_llm", Settings._llm)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(EXAMPLES, Path.cwd(), dirs_exist_ok=True)
    evaluate(f"with_{name}.py:search", queries="queries.jsonl", qrels="qrels.jsonl", metrics=["mrr"], name="run")
    flag, value, *live = flags.split()
    change = {"without": value} if flag == "--without" else {"set": parse_settings([value])}
    result = replay("run", live=bool(live), **change)
    assert [each.label for each in result.queries] == ["observed" if live else "exact"] * 3
    assert result.queries[0].before > 0, "the recorded ids are not the articles'"
