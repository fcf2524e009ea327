"""Templates as text. Whatever a template is given is escaped."""

from __future__ import annotations

import shlex
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_json

from ranktrace._version import __version__
from ranktrace_dashboard import figures
from ranktrace_evaluation.gate.figures import figure
from ranktrace_evaluation.sentences import counted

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


def _clipped(text: str, most: int) -> str:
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
        "span": figures.span,
        "counted": counted,
        "figure": figure,
        "shell": lambda *words: shlex.join(map(str, words)),
        "version": __version__,
    }
    environment.filters |= {
        **{each.__name__: each for each in (figures.metric, figures.signed, figures.score, figures.percent)},
        "duration": figures.duration,
        "moment": figures.moment,
        "number": "{:,}".format,
        "clipped": _clipped,
        "embedded": _embedded,
        "words": lambda name: name.replace("_", " "),
    }
    return environment


def render(template: str, /, **context: Any) -> str:
    text = _environment().get_template(f"{template}.html").render({"offline": False, **context})
    # JSON in a trace's labels can hold half a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="replace").decode()
