"""The `ranktrace_gate` fixture. Every pytest run imports this module, so it imports nothing else until it is used."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ranktrace_evaluation import Comparison, Evaluation
    from ranktrace_evaluation.gate.policy import PolicySource


@pytest.fixture(scope="session")
def ranktrace_gate() -> Callable[..., Comparison]:
    """Call it with a baseline and a candidate, as `ranktrace compare`. It fails the test with the gate's report."""
    return _gate


def _gate(
    baseline: str | os.PathLike[str] | Evaluation,
    candidate: str | os.PathLike[str] | Evaluation,
    *,
    policy: PolicySource = None,
    db: str | os.PathLike[str] | None = None,
    fail_on: str | Iterable[str] | None = None,
) -> Comparison:
    from ranktrace_cli.commands.compare import show
    from ranktrace_cli.output import printable
    from ranktrace_evaluation import Evaluation, compare
    from ranktrace_evaluation.gate.report import build_verdict, parse_fail_on

    failing = parse_fail_on(fail_on)
    old, new = (side.run if isinstance(side, Evaluation) else side for side in (baseline, candidate))
    result = compare(old, new, policy=policy, db=db)
    notes = list(map(printable, result.warnings))
    if build_verdict(result, failing) != "PASS":
        with contextlib.redirect_stdout(io.StringIO()) as report:
            show(result, None if db is None else os.fspath(db))
        pytest.fail("\n".join([report.getvalue(), *(f"warning: {note}" for note in notes)]).rstrip(), pytrace=False)
    if result.verdict != "PASS":
        notes.append(printable(f"{result.verdict}: {result.summary}"))
    for note in notes:
        warnings.warn(f"ranktrace: {note}", stacklevel=2)
    return result
