"""How Ray's workers reach the store."""

from __future__ import annotations

import contextlib

from ranktrace.internal import InputError
from ranktrace_collector import Location, Store, located, open_store, shared
from ranktrace_evaluation.ray.cluster import FORWARDED

_SAME_STORE = f"Every node must reach the same store; name in {FORWARDED} the variables that hold its credentials"
NOT_FOUND = f"a Ray worker did not find traces that this process does. {_SAME_STORE}."
"""A trace may have been deleted, but a folder of the same name on another node is another store."""


def shared_place(db: Location) -> str | None:
    """None for a file, whose traces have to be sent."""
    return place if shared(place := located(db)) else None


def open_in_worker(stack: contextlib.ExitStack, place: str) -> Store:
    try:
        return stack.enter_context(open_store(place))
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.?')}. {_SAME_STORE}") from None
