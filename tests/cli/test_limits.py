"""Oversize settings are refused, and no crash looks like a verdict of the gate."""

import gzip
import json
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.evaluation.commands import cli

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}*a{n}]\n" for n in range(12))
EACH = """
import contextlib, io, json, sys
from ranktrace_cli.main import main

for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command.split()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main()
        except SystemExit as ending:
            print(json.dumps([command, ending.code, said.getvalue()]))
"""


def sparse(name):
    with open(name, "wb") as file:
        file.truncate(4 << 30)


def test_each_is_refused_for_its_own_cause_under_a_memory_cap():
    causes = {"big.yaml": "limit", "bomb.yaml.gz": "limit", "aliases.yaml": "aliases", "deep.yaml": "nested"}
    causes |= {"pipe.yaml": "pipe", "/dev/zero": "device", "empty.yaml": "not a"}
    sparse("big.yaml")
    sparse("big.baseline")
    Path("bomb.yaml.gz").write_bytes(gzip.compress(b" " * (1 << 24)) * 256)
    Path("aliases.yaml").write_text(ALIASES)
    Path("deep.yaml").write_text("- " * 5000)
    Path("empty.yaml").touch()
    os.mkfifo("pipe.yaml")
    os.mkfifo("pipe.baseline")
    with zipfile.ZipFile("bomb.baseline", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("baseline.json", b" " * (65 << 20))
    expected = {f"{command} {file}": causes[file] for command in ("sweep", "compare a b --policy") for file in causes}
    for name, cause in {"big": "limit", "bomb": "times its size", "pipe": "pipe"}.items():
        expected[f"compare {name}.baseline {name}.baseline"] = cause
    for name in ("big", "aliases", "deep"):
        Path(name).mkdir()
        os.link(f"{name}.yaml", f"{name}/ranktrace-plan.yaml")
        expected[f"integrate {name} diff"] = causes[f"{name}.yaml"]
    grid = {"stages": {"a": {"type": "bm25"}}, "pipelines": [["a"]] * 5000, "grid": {"a.k": [1] * 1000}}
    Path("grid.json").write_text(json.dumps(grid))
    expected["sweep grid.json"] = "1,000 pipelines"
    expected["snapshot big.baseline"] = "limit"
    done = subprocess.run(
        [sys.executable, "-c", EACH, json.dumps(list(expected))],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30)),
        capture_output=True,
        text=True,
        timeout=300,
    )
    outcomes = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(outcomes) == len(expected), done.stderr
    assert [(c, code, said) for c, code, said in outcomes if code != 2 or expected[c] not in said] == []


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (MemoryError, 2),
        (RuntimeError, 70),
        (RecursionError, 70),
        (EOFError, 70),
        (GeneratorExit, 70),
        (SystemExit(1), 70),
        (SystemExit("a library gave up"), 70),
        (KeyboardInterrupt, 130),
        (BrokenPipeError(32, "Broken pipe"), 141),
    ],
)
def test_no_crash_exits_with_a_verdict(error, code, monkeypatch):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr("ranktrace_evaluation.gate.comparison.compare", crash)
    assert cli("compare", "a", "b", code=code).stdout == ""
