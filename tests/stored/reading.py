"""The stored samples, and what a store gives through the public surface."""

import contextlib
import gzip
import io
import json
import shutil
from pathlib import Path

import pytest

from ranktrace_cli.main import application

HERE = Path(__file__).parent


def asked(name, *arguments):
    """A command's JSON. It runs in this process, which is quicker."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        application(name)([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


def answers(db):
    def ask(*words):
        return asked(*words, "--db", db)

    views = {
        "searches": "trace",
        "operators": "trace, position",
        "candidates": "trace, position, rank",
        "feedback": "trace, document",
    }
    replayed = ask("replay", "main", "--without", "vectors")
    return {view: ask("sql", f"FROM {view} ORDER BY {order}", "--limit", 0) for view, order in views.items()} | {
        "runs": ask("runs"),
        "health": ask("health"),
        "explained": ask("explain", "main", "--query", "q1")["operators"],
        "swept": [each["metrics"] for each in ask("tradeoffs", "sweep")["datasets"][0]["pipelines"]],
        # Only the scores that the live replay stored give these a ranking.
        "replayed": [{key: each[key] for key in ("query_id", "label", "ranking")} for each in replayed["queries"]],
    }


def expected(samples, kind):
    then = json.loads(gzip.decompress((samples / "expected.json.gz").read_bytes()))[kind]
    if samples.name == "format-1" and kind != "spool":
        # These traces have no description of their code, so the same rankings are now inferred.
        assert {each["label"] for each in then["replayed"]} == {"exact"}
        then["replayed"] = [each | {"label": "inferred"} for each in then["replayed"]]
    return then


def opened(samples, kind):
    if kind == "segments":
        return str(shutil.copytree(samples / "segments", "segments"))
    Path("traces.duckdb").write_bytes(gzip.decompress((samples / "traces.duckdb.gz").read_bytes()))
    return "traces.duckdb"


def as_then(now, then):
    """Without the keys, and a view's columns, that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        if then.keys() >= {"columns", "rows"}:
            places = list(map(now["columns"].index, then["columns"]))
            now = now | {"columns": then["columns"], "rows": [[row[at] for at in places] for row in now["rows"]]}
        return {key: as_then(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return pytest.approx(now, rel=1e-9) if isinstance(now, float) else now
