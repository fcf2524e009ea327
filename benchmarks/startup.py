"""How long `--help` takes to answer, whole process, beside an interpreter that does nothing."""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from ranktrace_cli.main import COMMANDS

REPEATS = 7
BARE = "python -c pass"


def timed(command: list[str]) -> tuple[float, float]:
    """Milliseconds on the clock, and of CPU."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - began), 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)


def main() -> None:
    ranktrace = str(Path(sys.executable).with_name("ranktrace"))
    commands = {BARE: [sys.executable, "-c", "pass"], "ranktrace --help": [ranktrace, "--help"]}
    commands |= {f"ranktrace {name} --help": [ranktrace, name, "--help"] for name in COMMANDS}
    # In turns, so that a busy spell falls on all of them alike.
    rounds = [{name: timed(command) for name, command in commands.items()} for _ in range(REPEATS)]
    wall, cpu = ({name: statistics.median(each[name][i] for each in rounds) for name in commands} for i in (0, 1))
    ranked = sorted(list(commands)[2:], key=cpu.__getitem__)
    shown = {BARE: "", "ranktrace --help": "", ranked[len(ranked) // 2]: " (the median)", ranked[-1]: " (the slowest)"}
    print(f"{f'median of {REPEATS}':<44}{'ms':>6}{'CPU ms':>8}{'CPU ratio':>11}")
    for name, note in shown.items():
        print(f"{name + note:<44}{wall[name]:>6.0f}{cpu[name]:>8.0f}{cpu[name] / cpu[BARE]:>11.1f}")
