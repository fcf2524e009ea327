"""Findings as the pages show them: each with where it was seen, and the command that accepts it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from ranktrace_evaluation.findings.diagnose import summed_up
from ranktrace_evaluation.findings.model import SEVERITIES, Finding


@dataclass(frozen=True)
class ShownFinding:
    finding: Finding
    scope: Sequence[str] | None
    """The arguments with which `ranktrace diagnose` finds it too. None if that command cannot accept it."""
    place: str = ""
    page: str = ""
    """Both are given where findings of several places are listed together."""
    db: str | None = None
    """The store of its searches, if there are several."""

    @property
    def since_ms(self) -> float | None:
        return None if self.finding.since is None else 1000 * datetime.fromisoformat(self.finding.since).timestamp()

    @property
    def command(self) -> list[str]:
        """It accepts the finding, or takes that back."""
        flag = "--unaccept" if self.finding.accepted else "--accept"
        return [] if self.scope is None else ["ranktrace", "diagnose", *self.scope, flag, self.finding.acceptance.name]


@dataclass(frozen=True)
class FindingsView:
    summary: str
    """Empty if nothing was checked."""
    serious: Sequence[ShownFinding]
    """The faults, and then the changes."""
    notices: Sequence[ShownFinding]
    accepted: Sequence[ShownFinding]


def run_scope(run: str, flags: Sequence[str] | None) -> list[str] | None:
    return None if flags is None else [run, *flags]


def findings_view(shown: Iterable[ShownFinding], n: int, sampled: int) -> FindingsView:
    ordered = sorted(shown, key=lambda each: (each.finding.accepted, SEVERITIES.index(each.finding.severity)))
    standing = [each for each in ordered if not each.finding.accepted]
    return FindingsView(
        summed_up(n, sampled, tuple(each.finding for each in ordered)).summary if n else "",
        [each for each in standing if each.finding.severity != "notice"],
        [each for each in standing if each.finding.severity == "notice"],
        ordered[len(standing) :],
    )
