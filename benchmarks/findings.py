"""Whether `diagnose` names the operator that a fault was planted in, and is quiet on healthy pipelines.

`python -m benchmarks.findings NAME...` runs the rows whose names contain a NAME, and shows the trials that went wrong.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.planted import bugs, corpora, traffic
from benchmarks.planted.healthy import STYLES
from ranktrace_evaluation.findings.changes import changes
from ranktrace_evaluation.findings.faults import faults
from ranktrace_evaluation.findings.model import Finding, PipelineSample

NAMED = 0.95
FALSE_ALARMS = 0.01
TRIALS = 3
"""For each variant and spread."""
HEALTHY_TRIALS = 2
"""For each style and kind of traffic."""


@dataclass(frozen=True)
class Table:
    title: str
    kinds: dict[str, dict[str, bugs.Plant]]
    spreads: tuple[str, ...]
    severities: tuple[str, ...]
    """Those that count as naming the operator."""
    accusing: tuple[str, ...]
    """Those that count as blaming an innocent one."""
    targeted: tuple[str, ...]
    """The spreads that the target applies to."""


_FAULT, _CHANGE = traffic.FAULT_SPREADS, traffic.CHANGE_SPREADS
TABLES = (
    Table("fault", bugs.FAULTS, _FAULT, ("fault",), ("fault",), _FAULT),
    Table("change", bugs.CHANGES, _CHANGE, ("change", "fault"), ("change", "fault"), _CHANGE),
    Table("notice", bugs.NOTICES, _FAULT[:2], ("notice", "fault"), ("fault",), _FAULT[:1]),
)


@dataclass(frozen=True)
class Trial:
    name: str
    spread: str
    """Which searches had the plant, or for a healthy pipeline its kind of traffic."""
    findings: list[Finding]
    right: bool
    blames_innocent: bool = False

    def __str__(self) -> str:
        lines = [f"  {each.severity} {each.check} [{each.operator}] {each.summary}" for each in self.findings]
        verdict = "also blames another" if self.right else "wrong"
        return "\n".join([f"{self.name}; {self.spread}: {verdict}", *(lines or ["  no findings"])])


def _findings(sample: PipelineSample) -> list[Finding]:
    return [*faults(sample), *changes(sample)]


def planted_trial(table: Table, kind: str, variant: str, spread: str, number: int) -> Trial:
    plant, name = table.kinds[kind][variant], f"{kind}: {variant}"
    found = _findings(traffic.planted(plant, spread, name, number))
    named = {each.operator.partition("#")[0] for each in found if each.operator and each.severity in table.severities}
    blamed = {each.operator.partition("#")[0] for each in found if each.operator and each.severity in table.accusing}
    return Trial(name, spread, found, bool(named & plant.culprits), bool(blamed - plant.culprits))


def healthy_trial(style: str, kind: str, number: int) -> Trial:
    found = _findings(traffic.healthy(STYLES[style], kind, style, number))
    return Trial(style, kind, found, all(each.severity == "notice" for each in found))


def _heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _share(trials: Sequence[Trial]) -> float:
    return sum(trial.right for trial in trials) / len(trials)


def _planted_row(name: str, table: Table, trials: Sequence[Trial]) -> None:
    cells = [[trial.right for trial in trials if trial.spread == spread] for spread in table.spreads]
    _row(name, *[f"{sum(cell)}/{len(cell)}" for cell in cells], sum(trial.blames_innocent for trial in trials))


def _healthy_row(name: str, trials: Sequence[Trial]) -> None:
    counts = [
        sum(any(each.severity == severity for each in trial.findings) for trial in trials)
        for severity in ("fault", "change", "notice")
    ]
    _row(name, len(trials), *counts)


def _chosen(rows: Iterable[str], names: Sequence[str], title: str) -> list[str]:
    return [row for row in rows if not names or title in names or any(name in row for name in names)]


def planted_table(table: Table, kinds: Sequence[str], numbers: range, everything: list[Trial]) -> Iterator[str]:
    """Prints it, and yields the targets that were missed."""
    _heading(f"planted, expecting a {table.title}", *table.spreads, "wrong operator")
    done = []
    for kind in kinds:
        trials = [
            planted_trial(table, kind, variant, spread, number)
            for variant in table.kinds[kind]
            for spread in table.spreads
            for number in numbers
        ]
        _planted_row(kind.replace("_", " "), table, trials)
        done += trials
        if (share := _share([trial for trial in trials if trial.spread in table.targeted])) < NAMED:
            yield f"{kind} is named in {share:.0%} of trials"
    _planted_row("**all**", table, done)
    everything += done


def healthy_table(styles: Sequence[str], numbers: range, everything: list[Trial]) -> Iterator[str]:
    columns = ("trials", "false fault", "false change", "notices")
    _heading("healthy style", *columns)
    done = []
    for style in styles:
        trials = [healthy_trial(style, kind, number) for kind in traffic.HEALTHY_TRAFFIC for number in numbers]
        _healthy_row(style, trials)
        done += trials
    _healthy_row("**all**", done)
    _heading("the same trials, by traffic", *columns)
    for kind in traffic.HEALTHY_TRAFFIC:
        _healthy_row(kind, [trial for trial in done if trial.spread == kind])
    everything += done
    if (share := sum(not trial.right for trial in done) / len(done)) > FALSE_ALARMS:
        yield f"{share:.1%} of healthy trials give a fault or a change"


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="part of a row's name; or fault, change, notice, healthy"
    )
    parser.add_argument("--trials", type=int, help="for each cell")
    parser.add_argument("--first", type=int, default=0, help="the first trial's number; others give other seeds")
    options = parser.parse_args(arguments)
    if options.trials is not None and options.trials < 1:
        parser.error("--trials must be at least 1.")
    if absent := [file for file in corpora.FILES if not (corpora.DATA / file).is_file()]:
        return print(f"Skipped: there is no {corpora.DATA / absent[0]}. `make data` fetches it.")

    def numbers(default: int) -> range:
        return range(options.first, options.first + (options.trials or default))

    trials: list[Trial] = []
    missed: list[str] = []
    for table in TABLES:
        if kinds := _chosen(table.kinds, [name.replace(" ", "_") for name in options.names], table.title):
            missed += planted_table(table, kinds, numbers(TRIALS), trials)
    if styles := _chosen(STYLES, options.names, "healthy"):
        missed += healthy_table(styles, numbers(HEALTHY_TRIALS), trials)
    if not trials:
        parser.error(f"No row's name contains {' or '.join(map(repr, options.names))}.")
    for trial in trials:
        if options.names and (not trial.right or trial.blames_innocent):
            print(f"\n{trial}")
    print(f"\n{len(trials)} trials of {traffic.SEARCHES} searches, in {time.process_time():.0f} s of CPU.")
    if missed:
        sys.exit("Targets missed:\n" + "\n".join(f"- {each}" for each in missed))


if __name__ == "__main__":
    main(sys.argv[1:])
