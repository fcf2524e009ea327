"""Adding the explorer to a collector's app, behind its guards."""

from __future__ import annotations

import contextlib
import logging
import mimetypes
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from ranktrace.internal import InputError
from ranktrace_collector import Store, Unavailable, is_collector, located, open_store, reach
from ranktrace_collector.server import Refusal, refuse
from ranktrace_dashboard import api, pages
from ranktrace_dashboard.corpus import CorpusTexts
from ranktrace_dashboard.render import render_offline
from ranktrace_dashboard.routing import refusal
from ranktrace_dashboard.stores import NamedStore, NotFound, Stores

WAIT_SECONDS = 5.0
"""For one of the other stores. After that, a page goes on without it."""

log = logging.getLogger("ranktrace.collector")


def mount(
    app: FastAPI,
    db: str | None = None,
    others: Sequence[str] = (),
    *,
    read_only: bool = False,
    corpora: Sequence[Path] = (),
) -> None:
    """`db` is how the user named the store that the app owns. `others` are further paths or URLs to show."""
    places = [located(db), *map(located, others)]
    if len(set(places)) < len(places):
        raise InputError("the same store is given twice; give each --db once")
    own, *names = _names(places)
    sources = [NamedStore(own, lambda: contextlib.nullcontext(app.state.store), db, read_only)]
    for name, place, given in zip(names, places[1:], others, strict=True):
        sources.append(NamedStore(name, partial(_opened, place, read_only), _without_password(given)))
        # A mistyped path stops the command. A store that is only busy or away must not keep traces from arriving.
        try:
            with sources[-1].open():
                pass
        except Unavailable as error:
            log.warning("the store %s cannot be read now: %s", name, error)
    app.state.stores = Stores(sources, CorpusTexts(corpora))
    app.state.refuse = _locked
    app.include_router(api.router)
    app.include_router(pages.router)
    app.openapi = cache(partial(api.described, app.openapi))  # type: ignore[method-assign]
    # Windows's registry may call these plain text, which a browser then refuses to run.
    for suffix, kind in {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}.items():
        mimetypes.add_type(kind, suffix)
    app.mount("/static", StaticFiles(packages=[("ranktrace_dashboard", "static")]))
    app.add_exception_handler(404, _no_such_page)


@contextlib.contextmanager
def _opened(place: str, read_only: bool) -> Iterator[Store]:
    frozen, wait = read_only and not is_collector(place), WAIT_SECONDS
    with reach(place, create=False, read_only=True, wait=wait) if frozen else open_store(place, wait=wait) as store:
        yield store


def _without_password(place: str) -> str:
    parts = urlsplit(place)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if "://" in place else place


def _names(places: Sequence[str]) -> list[str]:
    """The shortest endings of their paths that tell the stores apart."""
    paths = [Path(_without_password(place).rpartition("://")[2]).parts for place in places]
    for length in range(1, max(map(len, paths)) + 1):
        names = [Path(*parts[-length:]).as_posix() for parts in paths]
        if len(set(names)) == len(names):
            return names
    return list(map(_without_password, places))


def _wants_page(headers: Mapping[str, str]) -> bool:
    return "text/html" in headers.get("accept", "")


def _locked(error: Refusal, headers: Mapping[str, str]) -> Response:
    """The guard's answer. For a browser it holds its own style sheet, since that would be refused too."""
    plain = refuse(error, headers)
    if not _wants_page(headers):
        return plain
    challenge = {name: value for name, value in plain.headers.items() if name == "www-authenticate"}
    return HTMLResponse(render_offline("locked.html", code=error.status, message=str(error)), error.status, challenge)


def _no_such_page(request: Request, error: Exception) -> Response:
    missing = NotFound(f"There is nothing at {request.url.path}.")
    return refusal(request, missing) if _wants_page(request.headers) else refuse(missing, request.headers)
