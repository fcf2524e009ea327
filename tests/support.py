"""What tests of several packages share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DATA = ROOT / ".data" if (ROOT / ".data").is_dir() else SHARED / "data"
DATASETS = {
    "scifact": ["corpus.jsonl"],
    "scifact-scores": ["scores.jsonl"],
    "hotpotqa": ["corpus.jsonl"],
    "hotpotqa-scores": ["scores.jsonl"],
    "trec-dl-2019": ["qrels.dl19-passage.txt", "run.bm25.txt", "run.colbert.txt"],
    "trec_eval": ["qrels.test", "qrels.rel_level", "results.test", "out.test.aq", "out.test.aql"],
}
"""The files by which each is known to be there."""


def require(present, reason):
    """Skip for want of data, a model or a server; in CI, fail."""
    if not present:
        (pytest.fail if os.environ.get("RANKTRACE_TEST_REQUIRE_ALL") == "1" else pytest.skip)(reason)


def labelled(name):
    """The folder of a public labelled dataset, to be read in place."""
    if os.environ.get("RANKTRACE_TEST_WITHOUT_DATA") == "1":
        pytest.skip("RANKTRACE_TEST_WITHOUT_DATA is set")
    for path in (DATA / name / file for file in DATASETS[name]):
        require(path.is_file(), f"{path} is missing: see Labelled data in docs/development.md")
    return DATA / name


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def cli(*arguments, code=0, **options):
    """Run the real command in its own process, and check its exit code."""
    command = [sys.executable, "-m", "ranktrace_cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)
