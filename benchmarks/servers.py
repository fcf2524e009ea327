"""Servers in their own processes, and what they use. The readings come from Linux's /proc."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def cpu_seconds(process: subprocess.Popen) -> float:
    """User and system time of all its threads."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_bytes(process: subprocess.Popen) -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def written_bytes(process: subprocess.Popen) -> int:
    return int(re.search(r"wchar:\s*(\d+)", Path(f"/proc/{process.pid}/io").read_text())[1])


@contextlib.contextmanager
def stopped_after(process: subprocess.Popen) -> Iterator[subprocess.Popen]:
    with process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


@contextlib.contextmanager
def collector(db: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    """`ranktrace serve` with its defaults on a free port, and its URL."""
    command = [sys.executable, "-m", "ranktrace_cli", "serve", "--db", db, "--port", "0"]
    with stopped_after(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)) as process:
        yield process, re.search(r"http://\S+", process.stdout.readline())[0]
