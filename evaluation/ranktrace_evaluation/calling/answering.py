"""One attempt at one query, in the process that holds the target."""

from __future__ import annotations

import hashlib
import itertools
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ranktrace._lineage import Trace
from ranktrace._session import Session
from ranktrace_evaluation.cases import Case, candidate_keys
from ranktrace_evaluation.costs import model_usage
from ranktrace_evaluation.manifest import Options
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_evaluation.targets import Target

_UNREADABLE = (
    "it returned nothing that reads as a ranking. Return a list of ids, of (id, score) pairs, or of objects with an "
    "`id`; for any other shape, use @rt.pipeline(candidates=...)"
)


@dataclass(frozen=True)
class Terms:
    """What holds for every query of a run."""

    options: Options
    k: int | None
    depth: int
    seed: int | None
    warmup: int


@dataclass(frozen=True)
class Attempt:
    query: JudgedQuery
    transient: bool = False
    """It failed, and another try might not."""
    wait: float = 0.0
    """The seconds that a service asked to be left alone."""


Caller = Callable[[Case], Attempt]


class Answerer:
    """Any number of threads may call it at once."""

    def __init__(self, target: Target, session: Session, terms: Terms) -> None:
        self._target, self._session, self._terms = target, session, terms
        self._calls = itertools.count()

    def __call__(self, case: Case) -> Attempt:
        options = self._terms.options
        warmup = next(self._calls) < self._terms.warmup
        seed_generators(self._terms.seed, case.query.id)
        candidates: list[tuple[str, Any]] | None = [] if options.match_on or options.match_pattern else None
        trace = self._target.record(self._session, case.query, candidates=candidates)
        if candidates:
            case = case.keyed(candidate_keys(candidates, options), options)
        raised = trace.root.error if trace.root else None
        query = case.answered(trace, raised or (_UNREADABLE if trace.ranking is None else None))
        warmup = warmup or bool(model_usage(trace).get("cached"))  # A cached reply took none of a model's time.
        return Attempt(replace(query, warmup=warmup, index_incomplete=_incomplete(trace)), transient=bool(raised))


def _incomplete(trace: Trace) -> bool:
    return (trace.labels or {}).get("metadata", {}).get("index_incomplete") is True


def seed_generators(seed: int | None, query_id: str = "") -> None:
    """Afresh for each query, so that its result depends on no other: not on order, a limit, or a resumption."""
    if seed is not None:
        own = int.from_bytes(hashlib.sha256(f"{seed} {query_id}".encode("utf-8", "surrogatepass")).digest()[:4])
        random.seed(own)
        np.random.seed(own)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(own)


def timed_out(seconds: float) -> str:
    return f"timed out after {seconds:g} s"
