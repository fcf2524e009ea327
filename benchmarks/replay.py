"""Offline replay of the standard search, against the first release: searches for each second of CPU, and peak memory.

RANKTRACE_BENCH_SIZES lists the stores' sizes. Speed is compared on the first; the others show how memory grows.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks import summary
from benchmarks.peers import RELEASE, release_folder, release_python

TARGET = 2
ROUNDS = 1
CHANGES = {"exact": "rerank", "bounded": "dense"}
"""The operator whose removal gets each label."""
# Each version has this module, with these two functions, and reads a store of its own format.
_STORE = "import sys; from benchmarks.stores import standard_store; print(standard_store(int(sys.argv[1])))"
_MEASURE = """
import json, sys
from pathlib import Path
from benchmarks.replay import _measure
print(json.dumps(_measure(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))))
"""


class Measured(NamedTuple):
    per_second: float
    megabytes: float
    labels: dict[str, int]


def _measure(path: Path, size: int, change: dict[str, str] | None) -> Measured:
    """With no change, the traces are only read."""
    import contextlib
    import resource
    import time

    from ranktrace_collector.store.database import Database
    from ranktrace_collector.store.file import FileStore
    from ranktrace_collector.store.interface import Selection
    from ranktrace_replay import Traffic
    from ranktrace_replay.change import Change
    from ranktrace_replay.counterfactual import replay_traces
    from ranktrace_replay.source import TraceSource

    with contextlib.closing(Database(path, read_only=True)) as database:
        store, started = FileStore(database), time.process_time()
        if change is None:
            labels = {"read": sum(1 for batch in store.traces(Selection(production=True)) for _ in batch)}
        else:
            found = TraceSource(Traffic(), store, settle=False)
            labels = replay_traces(found, Change.of(change["without"]), found.metrics[:1]).labels
        seconds = time.process_time() - started
    if sum(labels.values()) != size or "not_replayable" in labels:
        raise SystemExit(f"Of {size:,} searches, the answers were {labels}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Measured(size / seconds, peak, labels)


class Version(NamedTuple):
    python: Path
    folder: Path
    settings: Mapping[str, str] = {}

    def _run(self, code: str, *arguments: object) -> str:
        command = [self.python, "-c", code, *map(str, arguments)]
        env = {**os.environ, **self.settings}
        return subprocess.check_output(command, cwd=self.folder, env=env, text=True).strip()

    def measure(self, size: int, label: str | None) -> Measured:
        """In a new process, so that building the store has no part in its peak memory."""
        change = json.dumps(label and {"without": CHANGES[label]})
        found = Measured(*json.loads(self._run(_MEASURE, self._run(_STORE, size), size, change)))
        if label and found.labels != {label: size}:
            raise SystemExit(f"Without {CHANGES[label]}, all should be {label}. The answers were {found.labels}")
        return found


def main() -> None:
    size, *larger = map(int, os.environ.get("RANKTRACE_BENCH_SIZES", "100000,1000000").split(","))
    ours = Version(Path(sys.executable), Path(__file__).parent.parent)
    # A cache of its own: a store of its format that later code wrote has rules that it does not know, and so skips.
    release = Version(release_python(), release_folder(), {"XDG_CACHE_HOME": str(release_folder() / ".cache")})
    reading = ours.measure(size, None)
    print(f"reading alone, {size:,}: {reading.per_second:,.0f} searches/s, {reading.megabytes:.0f} MB", flush=True)
    best = {}
    for label in CHANGES:
        rounds = [(ours.measure(size, label), release.measure(size, label)) for _ in range(ROUNDS)]
        new, old = best[label] = [max(each, key=lambda run: run.per_second) for each in zip(*rounds, strict=True)]
        summary.record(
            f"Offline replay in one process ÷ {RELEASE}, `{label}`",
            f"{new.per_second / old.per_second:.2f}x (target {TARGET}x): {new.per_second:,.0f} and "
            f"{old.per_second:,.0f} a CPU second, in {new.megabytes:.0f} and {old.megabytes:.0f} MB",
        )
    for each in larger:
        (new, old), large = best["exact"], ours.measure(each, "exact")
        summary.record(
            f"Its peak memory at {each:,} searches ÷ at {size:,}",
            f"{large.megabytes / new.megabytes:.2f}x, and {large.megabytes / old.megabytes:.2f}x {RELEASE}'s at "
            f"{size:,}: {large.megabytes:.0f} MB, at {large.per_second:,.0f} a CPU second",
        )
