"""The findings that users have accepted as a design, kept in the store so that every view agrees."""

from __future__ import annotations

import json
import time
from typing import NamedTuple

from ranktrace_collector import Result, Store

_SCOPE, _KIND = "findings", "accepted"


class Acceptance(NamedTuple):
    """It holds for a pipeline of this name in every service and every run."""

    pipeline: str
    check: str
    operator: str | None

    @property
    def name(self) -> str:
        """As `--accept` takes it."""
        return self.check if self.operator is None else f"{self.check}:{self.operator}"


def acceptances(store: Store) -> frozenset[Acceptance]:
    return frozenset(Acceptance(*json.loads(each.key)) for each in store.results(_SCOPE, _KIND) if each.body["stands"])


def set_accepted(store: Store, acceptance: Acceptance, stands: bool) -> None:
    store.put_result(Result(_SCOPE, _KIND, json.dumps(acceptance), {"stands": stands}, time.time_ns()))
