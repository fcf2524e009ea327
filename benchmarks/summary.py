"""The headline figures of the topics, which `make bench` prints as one table at its end."""

from __future__ import annotations

import json
import os
from pathlib import Path

FILE_VARIABLE = "RANKTRACE_BENCH_SUMMARY"
"""Each topic runs in a process of its own, and adds its rows to this file."""


def record(row: str, figure: str) -> None:
    print(f"{row}: {figure}", flush=True)
    if path := os.environ.get(FILE_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps([row, figure]), file=file)


def print_table(path: Path) -> None:
    if rows := [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]:
        print("\n| | measured |\n|---|---|", *(f"| {row} | {figure} |" for row, figure in rows), sep="\n")
