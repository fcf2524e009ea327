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


def require(present, reason):
    """Skip for want of data, a model or a server; in CI, fail."""
    if not present:
        (pytest.fail if os.environ.get("RANKTRACE_TEST_REQUIRE_ALL") == "1" else pytest.skip)(reason)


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
