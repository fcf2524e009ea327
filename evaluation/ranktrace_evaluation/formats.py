"""How numbers, counts and lists are written, in every command, report and page.

A number that is None is written as nothing. Only the standard library is imported, as every command needs these.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence


def metric(value: float | None) -> str:
    return "" if value is None else f"{value:z.4f}"


def signed(value: float | None) -> str:
    """A change in a metric. One that rounds to zero has no sign."""
    return f"{value:+.4f}" if value is not None and round(value, 4) else metric(value)


def span(low: float, high: float, *, sign: bool = False) -> str:
    """An interval of a metric, or of its change. One number where the limits agree."""
    a, b = map(signed if sign else metric, (low, high))
    return a if a == b else f"{a} to {b}"


def score(value: float | None) -> str:
    """An operator's score of a document, which may be of any size."""
    if value is None:
        return ""
    return f"{value:,.0f}" if math.isfinite(value) and 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def number(value: float | None) -> str:
    """A count, or a mean of counts, as a whole number."""
    return "" if value is None else f"{value:,.0f}"


def percent(share: float | None) -> str:
    """Never rounded to none or all."""
    if share is None:
        return ""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def exact_percent(share: float) -> str:
    """A share that the user chose, such as a limit or a confidence, with the digits that they gave."""
    return f"{100 * share:.6g}%"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def milliseconds(value: float | None, *, sign: bool = False) -> str:
    """Without the unit, for a column whose heading has it."""
    if value is None:
        return ""
    size = abs(value)
    return f"{value:{'+' * sign}z,.{3 if 0 < size < 0.1 else 2 if size < 10 else 1 if size < 100 else 0}f}"


def duration(ms: float | None, *, sign: bool = False) -> str:
    if ms is None:
        return ""
    return f"{ms / 1000:{'+' * sign},.1f} s" if abs(ms) >= 10_000 else f"{milliseconds(ms, sign=sign)} ms"


def amount(cost: float | None, *, sign: bool = False) -> str:
    """A cost, in the currency of the declared prices. A small one keeps two digits, so that it never looks free."""
    if cost is None:
        return ""
    places = 1 - math.floor(math.log10(abs(cost))) if 0 < abs(cost) < 0.1 else 2
    return f"{cost:{'+' * sign}z,.{places}f}"


def counted(n: int, noun: str, plural: str | None = None) -> str:
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


def queries(n: int) -> str:
    return counted(n, "query", "queries")


def some_queries(ids: Sequence[str]) -> str:
    """Such as `5 queries (a, b, c and 2 more)`."""
    return f"{queries(len(ids))} ({listing(ids, 3)})"


def listing(names: Iterable[str], most: int = 10) -> str:
    """The first few distinct names, for a message."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def joined(parts: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def ended(text: str) -> str:
    """With a full stop, unless it ends a sentence already, as an application's error may."""
    text = text.rstrip()
    return text if text.endswith((".", "?", "!")) else f"{text}."


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
