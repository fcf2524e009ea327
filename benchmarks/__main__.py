"""Run the named topics, or all of them. A topic is a module of this folder that defines `main()`."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import summary


def topics() -> list[str]:
    # Read, not imported, so that one topic's heavy imports do not slow another.
    return [
        path.stem
        for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in ast.parse(path.read_bytes()).body)
    ]


def run(names: list[str]) -> int:
    known = topics()
    if unknown := [name for name in names if name not in known]:
        print(f"No benchmark is named {unknown[0]!r}. Choose from: {', '.join(known)}.", file=sys.stderr)
        return 2
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        (rows := Path(folder, "summary.jsonl")).touch()
        env = os.environ | {summary.FILE_VARIABLE: str(rows)}
        for name in names or known:
            print(f"\n== {name} ==", flush=True)
            # A process each, so that no topic inherits another's configuration, threads or peak memory.
            command = [sys.executable, "-c", f"from benchmarks.{name} import main; main()"]
            failed |= subprocess.run(command, cwd=Path(__file__).parent.parent, env=env).returncode != 0
        summary.print_table(rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
