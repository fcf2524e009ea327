"""A model's labels as a qrels file. Each row names the model, so rows stay marked when files are joined or cut."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets import load_dataset
from ranktrace_evaluation.files import save
from ranktrace_evaluation.formats import some_queries
from ranktrace_evaluation.identifiers import HASHED, stored_forms, stored_query_id

Grades = Mapping[str, Mapping[str, float]]
"""By query, then by document."""


def check_replaceable(file: str | os.PathLike[str], human: Grades) -> None:
    """Before any call is paid for. People's judgments in the file must be among the `human` ones that will be."""
    path = Path(file).expanduser()
    if path.suffix.lower() != ".jsonl":
        raise InputError(f"the labels are written as JSON Lines, so {file} must end in .jsonl.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{file} cannot be written: its folder is missing or read-only. Name another file.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        old = load_dataset(qrels=path)
    except InputError:
        raise InputError(f"{file} exists, and is no qrels file. Name a new file.") from None
    reviewed = any(each.status or each.hash for by_id in old.evidence.values() for each in by_id.values())
    by_model = {query: old.model_labels(query) for query in old.judgments}
    lost = any(
        id not in by_model[query] and grade not in map(human.get(stored_query_id(query), {}).get, stored_forms(id))
        for query, grades in old.judgments.items()
        for id, grade in grades.items()
    )
    if lost or reviewed or not any(by_model.values()):
        raise InputError(f"{file} holds people's judgments or reviews, which would be lost. Name a new file.")


def write_qrels(
    file: str | os.PathLike[str], model: str, by_model: Grades, human: Grades, query_ids: Mapping[str, str]
) -> list[str]:
    """`query_ids` has the plain form of those that the store hashed. Returns warnings."""

    def rows() -> Iterator[dict[str, object]]:
        for query, grades in by_model.items():
            own = query_ids.get(query, query)
            for id, grade in human.get(query, {}).items():
                yield {"query_id": own, "doc_id": id, "grade": grade}
            for id, grade in grades.items():
                yield {"query_id": own, "doc_id": id, "grade": grade, "model_labelled_by": model}

    save(file, (json.dumps(row) + "\n" for row in rows()))
    warnings = []
    if empty := [query for query, grades in by_model.items() if not grades and not human.get(query)]:
        some = some_queries(empty)
        warnings.append(
            f"{file} has no row for {some} with no results, so `evaluate` will leave out what scores 0 here."
        )
    if hashed := [query for query in by_model if query_ids.get(query, query).startswith(HASHED)]:
        warnings.append(f"{file} has hashed ids for {some_queries(hashed)}. Pass --queries to have the plain ones.")
    return warnings
