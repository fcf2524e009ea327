"""What every route of the explorer shares: its headers, how it reads a query string, and how it refuses."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from fastapi import BackgroundTasks, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ranktrace.internal import InputError
from ranktrace_collector.server import Refusal, refuse, status_of
from ranktrace_dashboard.forms import FieldError, Typo, typos
from ranktrace_dashboard.render import render

API = "/api/v1"
MAX_BODY = 64 << 10
_MOST_TYPOS = 10
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def page(template: str, /, status: int = 200, **context: Any) -> Response:
    return HTMLResponse(render(f"{template}.html", **{"typos": typos.get(), **context}), status, HEADERS)


def from_query(model: type[BaseModel]) -> Any:
    """Marks an argument as a model whose fields are query parameters, which `Query()` does only from FastAPI 0.115."""

    async def read(**values: Any) -> BaseModel:
        return model(**values)

    parameters = []
    for name, field in model.model_fields.items():
        query = Query(field.default, description=field.description)
        query.metadata = list(field.metadata)
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, keyword, default=query, annotation=field.annotation))
    read.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Depends(read)


def refusal(request: Request, error: InputError) -> Response:
    if request.url.path.startswith(API):
        return refuse(error, {})
    return page("refused", status_of(error), message=str(error), code=status_of(error))


async def _despite_typos(answer: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
    """A page that refuses a value is answered again without it. The API only refuses."""
    try:
        return await answer(request)
    except RequestValidationError as invalid:
        error = FieldError.of(invalid)
    except FieldError as refused:
        error = refused
    given, earlier = request.query_params.multi_items(), typos.get()
    wrong = [pair for pair in given if error.is_about(*pair)]
    if not wrong and earlier and (last := earlier[-1]).field == error.name:
        # There is no page without that value, so the refusal has the form.
        return page("refused", last.status, message=last.message, code=last.status, typos=(), typo=last, others=given)
    if not wrong or len(earlier) == _MOST_TYPOS or request.url.path.startswith(API):
        raise error
    rest = urlencode([pair for pair in given if not error.is_about(*pair)])
    token = typos.set((*earlier, Typo(*wrong[-1], str(error), error.status)))
    try:
        response = await _despite_typos(answer, Request({**request.scope, "query_string": rest.encode()}))
    finally:
        typos.reset(token)
    if response.status_code == 200:
        response.status_code = error.status
    return response


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Awaitable[Response]]:  # type: ignore[override]
        answer = super().get_route_handler()

        async def handle(request: Request) -> Response:
            request.state.afterwards = afterwards = BackgroundTasks()
            try:
                if request.method == "POST" and int(request.headers.get("content-length", MAX_BODY + 1)) > MAX_BODY:
                    raise Refusal(413, f"Send a Content-Length, of at most {MAX_BODY:,} bytes.")
                response = await _despite_typos(answer, request)
            except HTTPException as error:
                response = refusal(request, Refusal(error.status_code, error.detail))
            except InputError as error:
                response = refusal(request, error)
            response.headers.update(HEADERS)
            response.background = afterwards
            return response

        return handle
