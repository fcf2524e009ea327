"""`ranktrace diagnose` over a million searches, and what it costs ingest. docs/benchmarks.md."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import stores
from benchmarks.ingest import EACH, MILLION, Server, send, show
from benchmarks.servers import stopped_after
from ranktrace_collector import Selection, open_store

BASELINE = "9883b8f"
"""The last commit whose store kept nothing for `diagnose`."""
TARGET_SECONDS, TARGET_BYTES, TARGET_SLOWER = 5, 10**9, 0.1
REPEATS, SEARCHES = 5, 30_000
ROOT = Path(__file__).parent.parent
SERVE = """
import sys
from ranktrace_collector.server import Access, serving

with serving(sys.argv[1], Access(), port=0) as running:
    print(running.url, flush=True)
    running.thread.join()
"""


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def diagnose(db: Path) -> tuple[float, float, int]:
    """The whole process: seconds on the clock, seconds of CPU, and peak bytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "ranktrace_cli", "diagnose", "--json", "--db", db]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    assert json.loads(printed)["n"] == MILLION
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def at_a_million() -> None:
    # Linux counts a parent's peak memory as its child's, so the store is built by another process.
    subprocess.run([sys.executable, "-c", "from benchmarks import stores; stores.standard_store()"], check=True)
    first, *later = [diagnose(stores.standard_store()) for _ in range(1 + REPEATS)]
    walls, cpus, peaks = zip(*later, strict=True)
    wall, peak = statistics.median(walls), max(first[2], *peaks)
    show(f"diagnose, the median of {REPEATS}", f"{wall:.2f} s: {verdict(wall < TARGET_SECONDS)}")
    show("the slowest of those, and the run before them", f"{max(walls):.2f} s, {first[0]:.2f} s")
    show("its CPU", f"{statistics.median(cpus):.2f} s")
    show("its peak memory", f"{peak / 1e6:,.0f} MB: {verdict(peak < TARGET_BYTES)}")


def checked_out(folder: Path) -> dict[str, str]:
    """An environment in which Python imports the baseline's packages."""
    archive = subprocess.run(["git", "archive", BASELINE], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    wheel = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(str((folder / each).parent) for each in wheel["packages"])}


@contextlib.contextmanager
def collector(db: Path, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Without the explorer, which at the baseline needs packages that are no longer installed."""
    command = [sys.executable, "-c", SERVE, db]
    with stopped_after(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)) as process:
        url = process.stdout.readline().strip()
        assert url, "the collector did not start"
        yield process, url


def ingest() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with collector(folder / "then.duckdb", checked_out(folder)) as then, collector(folder / "now.duckdb") as now:
            # In turns, so that other load on the machine slows both alike. The first turn warms up.
            _, *turns = [(send(then, [body]), send(now, [body])) for body in stores.requests(SEARCHES + EACH, EACH)]
            formats = []
            for _, url in (then, now):
                with open_store(url) as store:
                    assert store.summaries(Selection(), 0)[0] == SEARCHES + EACH
                    formats += [batch[0][0].as_py() for batch in store.sql("SELECT format FROM ranktrace")]
            assert formats[0] < formats[1], "the baseline did not run its own code"
    before, after = map(sum, zip(*turns, strict=True))
    slower = after / before - 1
    show(f"ingest at {BASELINE} and now", f"{SEARCHES / before:,.0f} and {SEARCHES / after:,.0f} searches a CPU second")
    show("its CPU for each search", f"{slower:+.1%}: {verdict(slower <= TARGET_SLOWER)}")


def main() -> None:
    at_a_million()
    ingest()
    show("load average", f"{os.getloadavg()[0]:.1f}")
