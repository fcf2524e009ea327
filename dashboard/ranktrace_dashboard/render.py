"""Templates as text. Whatever a template is given is escaped."""

from __future__ import annotations

import math
import shlex
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_json

from ranktrace import __version__
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.gate.results import figure

NONE = "\N{EN DASH}"
_MINUS = "\N{MINUS SIGN}"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def metric(value: float | None) -> str:
    return NONE if value is None else f"{value:.4f}"


def signed(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{value:+.4f}".replace("-", _MINUS) if round(value, 4) else "0.0000"


def span(low: float, high: float, *, sign: bool = False) -> str:
    """One number where the limits agree."""
    a, b = map(signed if sign else metric, (low, high))
    return a if a == b else f"{a} to {b}"


def score(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{value:,.0f}" if math.isfinite(value) and 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def percent(share: float | None) -> str:
    """Never rounded to none or all."""
    if share is None:
        return NONE
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return NONE
    size = abs(milliseconds)
    if size >= 10_000:
        return f"{milliseconds / 1000:,.1f} s"
    return f"{milliseconds:,.{3 if 0 < size < 0.1 else 2 if size < 10 else 1 if size < 100 else 0}f} ms"


def moment(unix_ms: float | None, form: str = "%d %b %Y, %H:%M:%S UTC") -> str:
    try:
        return NONE if unix_ms is None else (_EPOCH + timedelta(milliseconds=unix_ms)).strftime(form)
    except OverflowError:
        # A trace's id says when it was made, and any sender can make one up.
        return "after 9999"


_IN_SCRIPT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def strict_json(value: Any) -> bytes:
    """As in the commands' `--json`: NaN and the infinities are strings, and an optional field is absent when None."""
    optional = [each.name for each in fields(value) if "optional" in each.metadata] if is_dataclass(value) else []
    return to_json(value, exclude={name for name in optional if getattr(value, name) is None}, inf_nan_mode="strings")


def _embedded(value: Any) -> Markup:
    return Markup(strict_json(value).decode().translate(_IN_SCRIPT))


def url(path: str, /, **parameters: Any) -> str:
    given = {name: value for name, value in parameters.items() if value is not None and value != ""}
    query = urlencode(given, doseq=True, errors="replace")
    return f"{path}?{query}" if query else path


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ranktrace_dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "url": url,
        "span": span,
        "counted": counted,
        "figure": figure,
        "shell": lambda *words: shlex.join(map(str, words)),
        "version": __version__,
    }
    environment.filters |= {
        **{each.__name__: each for each in (metric, signed, score, percent)},
        "duration": duration,
        "moment": moment,
        "number": "{:,}".format,
        "clipped": clipped,
        "embedded": _embedded,
        "words": lambda name: name.replace("_", " "),
    }
    return environment


def render(template: str, /, **context: Any) -> str:
    text = _environment().get_template(template).render({"offline": False, **context})
    # JSON in a trace's labels can hold half a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="replace").decode()
