"""A `Selection` as conditions on the table `spans`."""

from __future__ import annotations

from ranktrace_collector.store.arrow import storable
from ranktrace_collector.store.interface import Selection, revision_of
from ranktrace_collector.store.schema import LABELS, LISTED, among


def text(value: str) -> str:
    """An expression for any text. A quoted literal could not hold a NUL."""
    return f"decode(unhex('{storable(value)[0].encode().hex()}'))"


def span_condition(selection: Selection, *, listing: bool = False) -> str:
    """All of it but the version, which only the pipeline's span has. A `listing` leaves out unpublished runs."""
    names = {"run": selection.run, "service": selection.service, "pipeline": selection.pipeline}
    conditions = [f"{column} = {text(value)}" for column, value in names.items() if value is not None]
    if selection.since_ms is not None:
        conditions.append(f"time_ms >= {selection.since_ms:d}")
    if selection.until_ms is not None:
        conditions.append(f"time_ms < {selection.until_ms:d}")
    if selection.production:
        conditions.append("run IS NULL")
    elif listing or (selection.run is None and selection.ids is None):
        conditions.append(LISTED)
    if selection.ids is not None:
        conditions.append(among(selection.ids))
    return " AND ".join(conditions)


def has_revision(kind: str, value: str) -> str:
    return f"({LABELS} ->> '{kind}') = {text(value)}"


def root_condition(condition: str, version: str | None) -> str:
    """The pipeline's own spans that meet a condition, and have this version if one is given."""
    if version is None:
        return f"position = -1 AND {condition}"
    kind, value = revision_of(version)
    return f"position = -1 AND {condition} AND {has_revision(kind, value)}"


def of_version(condition: str, version: str | None) -> str:
    """The spans that meet a condition, of the searches that have this version if one is given."""
    if version is None:
        return condition
    return f"{condition} AND trace IN (SELECT trace FROM spans WHERE {root_condition(condition, version)})"
