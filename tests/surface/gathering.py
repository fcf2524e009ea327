"""The public surface as it is now, by section and subject."""

import contextlib
import os
import re
import tempfile
import tomllib
from unittest.mock import patch

import ranktrace as rt
from ranktrace_cli import pytest_plugin
from tests.support import ROOT
from tests.surface import commands, python, services


def surface():
    shapes = python.Shapes()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        patch.dict(os.environ, XDG_CACHE_HOME=folder, XDG_STATE_HOME=folder),
    ):
        return {
            "python": shapes.python(),
            "commands": commands.flags(),
            "json": commands.keys(shapes),
            "tables": services.tables(),
            "http": services.http(shapes),
            "mcp": services.tools(),
            "other": _other(),
        }


def _other():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    source = "".join(path.read_text(encoding="utf-8") for each in packages for path in (ROOT / each).rglob("*.py"))
    return {
        "environment": sorted(set(re.findall(r"\bRANKTRACE_[A-Z_]+", source))),
        "extras": sorted(project["project"]["optional-dependencies"].keys() - {"dev"}),
        "ranktrace.health() keys": list(rt.health()),
        "the fixture ranktrace_gate()": list(python.parameters(pytest_plugin._gate)),
    }
