"""A sample of the distinct queries of production, as a queries file to evaluate and label."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ranktrace.internal import Displayable, InputError
from ranktrace_collector import Location, Selection, open_store
from ranktrace_collector.queries import check_version, query_counts, sampled_queries
from ranktrace_evaluation import formats
from ranktrace_evaluation.files import save

MOST = 100_000


@dataclass(frozen=True)
class QuerySample(Displayable):
    summary: str
    file: str
    """The file that was written."""
    n: int
    """How many queries were written."""
    distinct: int
    """How many distinct queries they were drawn from."""
    searches: int
    """How many searches were selected."""
    redacted: int
    """How many searches were left out because redaction changed or dropped their query."""
    without_text: int
    """How many searches were left out because they had no query, or a blank one."""


def export_queries(
    file: str | os.PathLike[str],
    *,
    service: str | None = None,
    pipeline: str | None = None,
    version: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int = 200,
    seed: int = 0,
    db: Location = None,
) -> QuerySample:
    """Write up to `limit` distinct production queries as JSON Lines. Each text is as likely as any other.

    The same seed gives the same sample, and a larger `limit` adds to it.
    """
    if Path(file).suffix.lower() != ".jsonl":
        raise InputError(f"the queries are written as JSON Lines, so {file} must end in .jsonl.")
    if not 0 < limit <= MOST:
        raise InputError(f"--limit is {limit}. Give 1 to {MOST:,}.")
    if Path(file).expanduser().exists():
        raise InputError(f"{file} exists, and judgments may refer to its queries. Remove it, or name a new file.")
    selection = Selection.of_traffic(service, pipeline, version, since, until)
    with open_store(db) as store:
        searches, redacted, without_text, distinct = query_counts(store, selection)
        if not searches:
            check_version(store, selection)
            raise InputError("no production search matches. See `ranktrace traces` for what is stored.")
        drawn = sampled_queries(store, selection, limit, seed)
    left_out = "".join(
        f" Left out {_searches(n)} {why}."
        for n, why in ((redacted, "whose query redaction changed or dropped"), (without_text, "with no query text"))
        if n
    )
    if not drawn:
        raise InputError(f"no query can be run again, so nothing was written.{left_out}")
    rows = ({"id": query_id(text), "text": text, "searches": n} for text, n in drawn)
    save(file, (json.dumps(row) + "\n" for row in rows))
    among = formats.counted(distinct, "distinct query", "distinct queries")
    summary = f"Wrote {len(drawn):,} of the {among} in {_searches(searches)} to {file}.{left_out}"
    return QuerySample(summary, str(file), len(drawn), distinct, searches, redacted, without_text)


def query_id(text: str) -> str:
    """The same in every sample, so that labels carry over. It is short, or redaction would take it for a key."""
    return "q-" + base64.b32encode(hashlib.sha256(text.encode()).digest())[:12].decode().lower()


def _searches(n: int) -> str:
    return formats.counted(n, "search", "searches")
