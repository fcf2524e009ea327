"""From plan to verified and back."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ranktrace._errors import InputError
from ranktrace_cli.integrate.apply import apply, revert
from ranktrace_cli.integrate.plan import plan
from ranktrace_cli.integrate.probe import Probe
from ranktrace_cli.integrate.verify import verify
from ranktrace_cli.main import main
from ranktrace_cli.project import Project
from tests.cli.samples import SAMPLES, copy, sources


def kinds(preview):
    return {operator["name"]: operator["kind"] for operator in preview.operators}


def amend(folder, name, **fields):
    path = folder / "ranktrace-plan.yaml"
    tree = yaml.safe_load(path.read_text())
    next(entry for entry in tree["pipelines"] + tree["operators"] if entry["name"] == name).update(fields)
    path.write_text(yaml.safe_dump(tree))


def application(folder, sample):
    """What the application answers, run by itself."""
    module, function = sample.call.split(":")
    script = f"from {module} import {function}\nfor query in {sample.queries!r}: print({function}(query))"
    return subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, check=True).stdout


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["ranktrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == code, printed
        return printed.err if code == 2 else printed.out

    return run


@pytest.mark.parametrize("name", SAMPLES)
def test_a_project_goes_from_plan_to_verified_and_back(name, command):
    folder, sample = copy(name), SAMPLES[name]
    original, answers = sources(folder), application(folder, sample)

    planned = json.loads(command("integrate", name, "--json"))
    assert {operator["name"]: operator["kind"] for operator in planned["operators"]} == sample.operators
    assert [pipeline["function"] for pipeline in planned["pipelines"]] == [sample.pipeline]
    assert sources(folder) == original

    listed = command("integrate", name, "apply")
    edited = [file for file, content in sources(folder).items() if content != original[file]]
    assert sorted(edited) == planned["files"] and all(file in listed for file in edited)
    assert "no trace" in command("integrate", name, "verify", code=1)

    assert application(folder, sample) == answers
    verified = json.loads(command("integrate", name, "verify", "--json"))
    assert verified["ready"] and verified["traces"] == len(sample.queries) and verified["untraced"] == []
    assert verified["hints"] == [], "so few searches can fit a wrong rule"
    assert {each["name"]: each["connected"] for each in verified["operators"]} == dict.fromkeys(
        sample.operators, len(sample.queries)
    )

    command("integrate", name, "revert")
    assert sources(folder) == original


@pytest.mark.parametrize("name", SAMPLES)
def test_a_watched_call_confirms_each_operator(name):
    folder, sample = copy(name), SAMPLES[name]
    preview = plan(Project(folder), Probe(sample.call, sample.queries))
    assert kinds(preview) == sample.operators
    assert [(each["function"], each["confidence"]) for each in preview.pipelines] == [(sample.pipeline, "high")]
    assert {each["confidence"] for each in preview.operators} == {"high"}
    assert not preview.unresolved


def test_the_rules_that_verify_finds_make_replay_exact(command):
    folder = copy("functions")
    # No rule speaks for a helper that is given the results, and none is offered for a fusion that may cut.
    text = (folder / "app.py").read_text().replace("    log_results(query, hits)\n", "")
    uncut = "sorted(scores.items(), key=lambda pair: -pair[1])"
    (folder / "app.py").write_text(text.replace("top_n(scores, len(scores))", uncut))
    queries = [
        f"{verb} {noun}" for verb in ("reset", "sign", "download") for noun in ("password", "order", "data", "email")
    ]
    project, trial, original = Project(folder), Probe("app:search", tuple(queries)), sources(folder)
    plan(project)
    apply(project)
    first = verify(project, trial)
    labels = {each.name: each.offline for each in first.operators}
    assert first.ready and labels["top_k"] == {"exact": 12} and labels["vector_search"] == {"inferred": 12}
    assert "rule: rt.rules.RRF(" in command("integrate", folder, "verify")

    for hint in first.hints:
        amend(folder, hint.operator, rule=hint.rule.removeprefix("rule="))
    assert verify(project).problems == ("ranktrace-plan.yaml has changed since it was applied. Apply it again.",)
    assert apply(project).files == ("app.py",)
    stale = verify(project)
    assert not stale.ready and stale.traces == 0

    second = verify(project, trial)
    assert second.ready and {each.name: each.offline for each in second.operators}["vector_search"] == {"exact": 12}
    revert(project)
    assert sources(folder) == original


BROKEN = """
def bm25(query): return [("a", 2.0), ("b", 1.0), ("c", 0.5)]
def dense(query): return [("x", 2.0), ("y", 1.0)]
def keyword_fallback(query): return [("z", 1.0)]
def rerank(query, hits): return [(name, -score) for name, score in reversed(hits)]

def search(query):
    hits, shadow = bm25(query), dense(query)
    if not hits:
        hits = keyword_fallback(query)
    return rerank(query, hits[:2])

def other(query): return []
"""


def test_verify_names_each_operator_that_is_not_connected():
    Path("app.py").write_text(BROKEN)
    project = Project.at(".")
    plan(project)
    apply(project)
    result = verify(project, Probe("app:search", ("q",)))
    assert not result.ready and "before rerank" in result.untraced
    assert {each.name: each.connected for each in result.operators} == {
        "bm25": 1,
        "dense": 0,
        "keyword_fallback": 0,
        "rerank": 1,
    }
    assert "dense returns a list that does not reach the result" in result.problems[0]
    assert "keyword_fallback never ran" in result.problems[1]
    assert "made no trace" in verify(project, Probe("app:other", ("q",))).problems[0]


def test_verify_says_when_lanes_share_a_function():
    Path("app.py").write_text(
        "def retrieve(query, index): return [(name, 1.0) for name in index]\n"
        "def merge(a, b): return a + b\n"
        "def search(query): return merge(retrieve(query, 'ab'), retrieve(query, 'cd'))\n"
    )
    project = Project.at(".")
    plan(project)
    apply(project)
    result = verify(project, Probe("app:search", ("q",)))
    assert result.ready and "only numbered: retrieve, retrieve#2" in result.notes[0]


def test_verify_is_not_ready_if_the_result_cannot_be_read():
    folder, sample = copy("classes"), SAMPLES["classes"]
    project = Project(folder)
    plan(project)
    amend(folder, "search", candidates=None)
    apply(project)
    result = verify(project, Probe(sample.call, sample.queries))
    assert not result.ready and "Give it `candidates`" in result.problems[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError(query)", "raised KeyError at .*app.py, line 3"),
        ("raise OSError('is it built?')", r"is it built\? Fix that"),
        ("os._exit(7)", "ended its process, with status 7"),
        ("input()", "raised EOFError"),
    ],
)
def test_a_call_that_fails_writes_no_plan(body, message):
    Path("app.py").write_text(f"import os\ndef search(query):\n    {body}\n")
    with pytest.raises(InputError, match=message):
        plan(Project.at("."), Probe("app:search", ("q",)))
    assert not Path("ranktrace-plan.yaml").exists()


def test_a_call_that_hangs_is_stopped():
    Path("app.py").write_text("import time\ndef search(query):\n    time.sleep(600)\n")
    with pytest.raises(InputError, match=r"had not finished after 0\.5 s"):
        plan(Project.at("."), Probe("app:search", ("q",), timeout=0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["apply", "."], "give the folder and then"),
        (["nowhere"], "is not a folder"),
        ([".", "--call", "app:search"], "go together"),
        ([".", "apply"], "Run the `plan` phase first"),
        ([".", "verify"], "Run the `apply` phase first"),
        ([".", "revert", "--force"], "takes no --force"),
        (["."], "has no Python files"),
    ],
)
def test_bad_usage_names_the_remedy(arguments, message, command):
    assert message in command("integrate", *arguments, code=2)


@pytest.mark.parametrize(("name", "module"), [("integrate", "libcst"), ("mcp", "mcp")])
def test_a_missing_extra_is_named(name, module, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "ranktrace[{name}]"' in command(name, ".", code=2)
