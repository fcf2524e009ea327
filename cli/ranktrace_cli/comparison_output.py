"""A comparison in the terminal."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from ranktrace_cli.output import say, table

if TYPE_CHECKING:
    from ranktrace_evaluation.gate.results import Comparison


def show(result: Comparison, db: str | None) -> None:
    from ranktrace_evaluation.gate.report import headline, sections, subtitle

    _line(f"{result.verdict}: {headline(result)}")
    _line(subtitle(result))
    for section in sections(result):
        say()
        if section.title:
            _line(section.title + (":" if section.items or section.rows else "."))
        for item in section.items:
            _line(f"  {item}")
        if section.rows:
            table(section.header, section.rows, section.right)
        if section.note:
            _line(section.note)
    if result.verdict != "PASS" and result.candidate.path is None:
        _example(result, db)


def _example(result: Comparison, db: str | None) -> None:
    worst = next(iter(result.queries), None)
    if result.lost:
        lost = result.lost[0].documents[0]
        say()
        _line(f"For query {lost.query_id} the baseline had {lost.id} at rank {lost.baseline_rank}. {lost.account}")
        what = ["--query", lost.query_id, "--doc", lost.id]
    elif worst and worst.candidate[result.metric] < worst.baseline[result.metric]:
        say()
        what = ["--query", worst.query_id]
    else:
        return
    _line(f"See it: {shlex.join(['ranktrace', 'explain', result.candidate.run, *what, *(['--db', db] if db else [])])}")


def _line(text: str) -> None:
    """A line break in users' text must not start a line of its own, which a CI runner may take for a command."""
    say(text.replace("\n", " "))
