"""Reading queries."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import values
from ranktrace_evaluation.datasets.layouts import QUERIES, bare
from ranktrace_evaluation.datasets.model import Query, Source
from ranktrace_evaluation.datasets.problems import Report, examples, passed_over, refuse, shown
from ranktrace_evaluation.datasets.qrels import Labels, excluded_ids
from ranktrace_evaluation.datasets.records import Record, records

_LIKE_A_LABEL = re.compile(
    r"relevan|^gold|qrel|judge?ment|^(exclu|ignor)|^(hard)?(positive|negative)|^(pos|neg|filter|grades?|reviewstatus)$"
    r"|^(ratings?|stars)$"
    r"|(doc|document|passage|chunk|context|corpus)ids?$|pids$|^(expected|groundtruth|reference).*(ids?|docs?)$"
)
_LIKE_AN_ID = re.compile(r"id$|^(no|nr|num|number|key|idx|index|column1)$")


def read_queries(source: Source) -> list[Query]:
    """Every query, judged or not, in order."""
    return list(gather_queries(source, refuse, None).values())


def gather_queries(source: Source, report: Report, labels: Labels | None, *, inline: bool = True) -> dict[str, Query]:
    """The queries by id. Excluded ids go to `labels`, and so do judgments beside them, unless `inline` is false."""
    found: dict[str, Query] = {}
    remarked: set[str | None] = set()
    for position, record in enumerate(records(source, QUERIES, report), 1):
        try:
            query = _query(record, position if inline else None)
            for cause in _unused(record, query, remarked, inline):
                report(passed_over(record.where, cause))
            first = found.setdefault(query.id, query)
            if first is not query:
                same = _asked(first) == _asked(query)
                cause = "is repeated. Remove one" if same else "is used for two different queries. Rename one"
                report(record.problem("duplicate_query", f"the query id {shown(query.id)} {cause}", warning=same))
            elif not query.text:
                cause = f"query {shown(query.id)} has no text. Add it, or remove the query"
                report(record.problem("empty_query", cause, warning=True))
            if labels is not None and query.excluded_ids:
                labels.excluded.setdefault(query.id, set()).update(query.excluded_ids)
            if labels is not None and inline and "relevant" in record.fields:
                labels.add_inline(query.id, record)
        except InputError:
            raise
        except ValueError as error:
            report(record.problem("malformed", error))
    return found


def _asked(query: Query) -> object:
    return query.text, query.filters, query.metadata.get("time_anchor")


def _unused(record: Record, query: Query, remarked: set[str | None], inline: bool) -> Iterator[str]:
    """What looks like a label or an id, and is not read as one. Each name is remarked on once."""
    if str(query.metadata.get("status")).lower() == "rejected" and "status=rejected" not in remarked:
        remarked.add("status=rejected")
        yield "a query's 'status' is kept as metadata, so a rejected query is scored. Remove it to leave it out"
    for name in query.metadata:
        if name not in remarked:
            remarked.add(name)
            if _LIKE_A_LABEL.search(bare(name)):
                read = "`relevant_doc_ids`, `excluded_ids` and `filters`"
                yield f"{shown(name)} is kept as metadata, and changes no score. A query's {read} do"
            elif "id" not in record.fields and _LIKE_AN_ID.search(bare(name)):
                yield f"queries are numbered from 1, and {shown(name)} is metadata. If it is their id, name it `id`"
    if not inline and "relevant" in record.fields and None not in remarked:
        remarked.add(None)
        yield "the judgments beside the queries are not read, since the qrels replace them"


def _query(record: Record, position: int | None) -> Query:
    fields = record.fields
    if "text" not in fields:
        others = f" among {examples(record.rest, 6)}" if record.rest else ""
        raise ValueError(f"there is no query text{others}. Name that field `text`, `query` or `question`")
    # A query that carries its own judgments has nothing to be joined with.
    numbered = "id" not in fields and "relevant" in fields and position is not None
    query_id = str(position) if numbered else values.identifier(fields.get("id"), "query id")
    # The explorer's export marks these. Run as they are, they would score a search that nobody made.
    if record.rest.get("redacted") is True:
        raise ValueError(
            f"redaction changed the text of query {shown(query_id)}. "
            "Restore the text and set `redacted` to false, or remove the query"
        )
    metadata = record.metadata()
    if not values.is_blank(fields.get("time_anchor")):
        metadata["time_anchor"] = values.plain(fields["time_anchor"])
    text = values.text(fields["text"], "query text")
    filters = values.mapping(fields.get("filters"), "filters")
    return Query(query_id, text if text.strip() else "", metadata, filters, tuple(excluded_ids(record)))
