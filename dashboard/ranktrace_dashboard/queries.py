"""Searching, filtering, sorting and paging a run's queries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from ranktrace_dashboard.digest import Digest, QueryRow

T = TypeVar("T")
PAGE = 50


@dataclass(frozen=True)
class Page(Generic[T]):
    total: int
    page: int
    pages: int
    items: tuple[T, ...]


def paged(items: Sequence[T], page: int) -> Page[T]:
    """A page past the last is the last."""
    pages = max(1, -(-len(items) // PAGE))
    page = min(page, pages)
    return Page(len(items), page, pages, tuple(items[(page - 1) * PAGE : page * PAGE]))


class QueryFilter(BaseModel):
    q: str = Field(default="", description="Text in the query or its id, in any case.")
    cause: str = Field(default="", description="The diagnosis of a relevant document that missed the top k.")
    operator: str = Field(default="", description="The operator that dropped that document.")
    reason: str = Field(default="", description="The reason for that miss, as the run's `misses` word it.")
    key: str = Field(default="", description="A key of the queries' metadata.")
    value: str = Field(default="", description="Its value.")
    sort: Literal["worst", "best", "missed", "slowest", "given"] = "worst"
    page: int = Field(default=1, ge=1)

    def admits(self, row: QueryRow) -> bool:
        text = self.q.strip().casefold()
        if text and text not in row.query_id.casefold() and text not in (row.query or "").casefold():
            return False
        if self.key and row.metadata.get(self.key) != self.value:
            return False
        return not (self.cause or self.operator or self.reason) or any(
            self.cause in ("", each.cause) and self.operator in ("", each.operator) and self.reason in ("", each.reason)
            for each in row.missed
        )


def select(run: Digest, wanted: QueryFilter) -> list[QueryRow]:
    orders: dict[str, Callable[[QueryRow], tuple[float, ...]]] = {
        # Among equals, a loss that an operator answers for is the one that can be mended.
        "worst": lambda row: (row.metrics[run.metric], -sum(each.operator is not None for each in row.missed)),
        "best": lambda row: (-row.metrics[run.metric],),
        "missed": lambda row: (-len(row.missed), row.metrics[run.metric]),
        "slowest": lambda row: (-(row.milliseconds or 0),),
        "given": lambda row: (),
    }
    return sorted(filter(wanted.admits, run.queries), key=orders[wanted.sort])
