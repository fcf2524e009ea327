"""Templates as text. Whatever a template is given is escaped."""

from __future__ import annotations

import base64
import hashlib
import re
import shlex
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ranktrace import __version__
from ranktrace_dashboard import strict_json
from ranktrace_dashboard.names import shortened
from ranktrace_dashboard.tables import folding
from ranktrace_evaluation import formats
from ranktrace_evaluation.gate.results import figure

_NONE = "\N{EN DASH}"
_FORMATS = ("metric", "signed", "score", "percent", "duration", "amount", "p_value", "number")
_BRIEF = 1_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_IN_SCRIPT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def _typeset(form: Callable[..., str]) -> Callable[..., str]:
    """A number format, with a true minus sign, and a dash for None."""
    return lambda *values, **options: re.sub(r"(?<!e)-", "\N{MINUS SIGN}", form(*values, **options)) or _NONE


def moment(unix_ms: float | None, form: str = "%d %b %Y, %H:%M:%S UTC") -> str:
    try:
        return _NONE if unix_ms is None else (_EPOCH + timedelta(milliseconds=unix_ms)).strftime(form)
    except OverflowError:
        # A trace's id says when it was made, and any sender can make one up.
        return "after 9999"


def _embedded(value: Any) -> Markup:
    return Markup(strict_json.dumps(value, compact=True).translate(_IN_SCRIPT))


def url(path: str, /, **parameters: Any) -> str:
    given = {name: value for name, value in parameters.items() if value is not None and value != ""}
    query = urlencode(given, doseq=True, errors="replace")
    return f"{path}?{query}" if query else path


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _brief(value: object) -> object:
    return clipped(value, _BRIEF) if type(value) is str else value


@cache
def _environment(brief: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("ranktrace_dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=_brief if brief else None,
    )
    environment.globals |= {
        "url": url,
        "span": _typeset(formats.span),
        "counted": formats.counted,
        "figure": figure,
        "shell": lambda *words: shlex.join(map(str, words)),
        "version": __version__,
    }
    environment.filters |= {
        **{name: _typeset(getattr(formats, name)) for name in _FORMATS},
        "moment": moment,
        "clipped": clipped,
        "shortened": shortened,
        "embedded": _embedded,
        "words": lambda name: name.replace("_", " "),
    }
    return environment


def render(template: str, /, **context: Any) -> str:
    return folding(_rendered(_environment(brief=False), template, {"offline": False, **context}))


def render_brief(template: str, /, **context: Any) -> str:
    """A part of a page, with no links, in which every long text is cut short."""
    return _rendered(_environment(brief=True), template, {"offline": True, **context})


def _rendered(environment: Environment, template: str, context: dict[str, Any]) -> str:
    text = environment.get_template(template).render({"layout": "base.html", "most": 100, "typos": (), **context})
    # JSON in a trace's labels can hold half a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="replace").decode()


def render_offline(template: str, /, **context: Any) -> str:
    """One file that holds its style sheet, and whose policy lets it load and run nothing."""
    style = (files("ranktrace_dashboard") / "static" / "explorer.css").read_text(encoding="utf-8")
    hashed = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{hashed}'; base-uri 'none'; form-action 'none'"
    return render(template, offline=True, style=Markup(style), policy=policy, **context)
