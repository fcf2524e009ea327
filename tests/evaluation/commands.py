"""The real commands, in this process: starting another takes longer than most of them do."""

import contextlib
import io
import json
import sys
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from ranktrace_cli.main import main


def cli(*arguments, code=0):
    command, out, err = ["ranktrace", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", command),
        patch.object(sys, "excepthook"),  # Typer installs its own.
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    codes = code if isinstance(code, tuple) else (code,)
    assert exit.value.code in codes, f"exit {exit.value.code}\n{out.getvalue()}\n{err.getvalue()}"
    return CompletedProcess(command, exit.value.code, out.getvalue(), err.getvalue())


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)
