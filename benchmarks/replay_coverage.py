"""How many what-ifs offline replay answers on pipelines with no rules, and how many of its answers are right.

The truth is the changed pipeline, run without ranktrace. A what-if has the weakest label of its queries' answers, and
is right if all of them are. RANKTRACE_BENCH_DETAILS=1 also lists those that are refused or wrong.
"""

from __future__ import annotations

import importlib
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.pipelines.library import QUERIES
from benchmarks.pipelines.truth import Truth, parse
from benchmarks.pipelines.what_ifs import WHAT_IFS
from ranktrace_evaluation import evaluate
from ranktrace_replay import replay
from ranktrace_replay.results import QueryReplay

LABELS = ("exact", "bounded", "inferred", "not_replayable")
"""From the strongest to the weakest."""
ANSWERED, INFERRED_RIGHT = 0.9, 0.99
RELEVANT = {query["id"]: set(query["relevant_doc_ids"]) for query in QUERIES}


class Answer(NamedTuple):
    label: str
    right: bool
    ranked: bool
    """It gives the ranking, and not only limits."""
    reason: str | None


class WhatIf(NamedTuple):
    name: str
    answers: list[Answer]

    @property
    def overall(self) -> Answer:
        weakest = max(self.answers, key=lambda answer: LABELS.index(answer.label))
        return weakest._replace(right=all(a.right for a in self.answers), ranked=all(a.ranked for a in self.answers))


def ndcg(ranking: Sequence[str], relevant: set[str]) -> float:
    """At 10. A document that comes twice earns only the first time."""
    ranks = [ranking.index(key) for key in relevant.intersection(ranking[:10])]
    return sum(1 / math.log2(rank + 2) for rank in ranks) / sum(
        1 / math.log2(rank + 2) for rank in range(len(relevant))
    )


def judged(answer: QueryReplay, truth: list[str]) -> Answer:
    right = answer.ranking is None or list(answer.ranking) == truth
    if answer.label != "not_replayable":
        right = right and answer.low - 1e-9 <= ndcg(truth, RELEVANT[answer.query_id]) <= answer.high + 1e-9
    return Answer(answer.label, right, answer.ranking is not None, answer.reason)


def what_ifs(pipeline: str, db: Path) -> Iterator[WhatIf]:
    # Loaded afresh, because a pipeline may keep a cache.
    search = importlib.reload(importlib.import_module(f"benchmarks.pipelines.{pipeline}")).search
    evaluation = evaluate(search, dataset=QUERIES, metrics=["ndcg@10"], db=db)
    if evaluation.failed:
        raise RuntimeError(f"{pipeline} failed: {evaluation.failures[0]}")
    before = Truth(pipeline)
    for what_if in WHAT_IFS[pipeline].split():
        without, settings = parse(what_if)
        truth = Truth(pipeline, without, settings)
        if any(found - before.retrieved[query] for query, found in truth.retrieved.items()):
            raise ValueError(f"{pipeline} {what_if} needs a new retrieval")
        answers = replay(evaluation.run, without=without, set=settings, db=db).queries
        yield WhatIf(f"{pipeline} {what_if}", [judged(answer, truth.rankings[answer.query_id]) for answer in answers])


def measure(folder: Path) -> list[WhatIf]:
    return [each for pipeline in WHAT_IFS for each in what_ifs(pipeline, folder / f"{pipeline}.duckdb")]


def _cells(answers: Sequence[Answer], labels: Sequence[str]) -> str:
    chosen = [answer for answer in answers if answer.label in labels]
    cells = [f"{len(chosen):,}", f"{len(chosen) / len(answers):.1%}", "", ""]
    if chosen and "not_replayable" not in labels:
        cells[2] = f"{sum(answer.right for answer in chosen) / len(chosen):.1%}"
        cells[3] = f"{sum(answer.ranked for answer in chosen) / len(chosen):.1%}"
    return " | ".join(cells)


def table(results: Sequence[WhatIf]) -> str:
    overall, each = [result.overall for result in results], [answer for result in results for answer in result.answers]
    rows = {f"`{label}`": [label] for label in LABELS} | {"answered offline": LABELS[:-1]}
    return "\n".join(
        [
            "| label | what-ifs | share | right | with a ranking | queries | share | right | with a ranking |",
            "|---|" + "--:|" * 8,
            *(f"| {name} | {_cells(overall, labels)} | {_cells(each, labels)} |" for name, labels in rows.items()),
        ]
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder))
    print(f"{len(results)} what-ifs on {len(WHAT_IFS)} pipelines, with {len(QUERIES)} queries each.")
    print(f"Targets: {ANSWERED:.0%} answered, {INFERRED_RIGHT:.0%} of `inferred` right, and all of the rest.\n")
    print(table(results))
    if os.environ.get("RANKTRACE_BENCH_DETAILS"):
        for result in results:
            label, right, _, reason = result.overall
            if label == "not_replayable" or not right:
                print(f"{result.name}: {label}, {sum(not a.right for a in result.answers)} wrong. {reason}")
