"""`ranktrace explain`: one search, a line an operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, show_sections
from ranktrace_evaluation.formats import shortened
from ranktrace_evaluation.sections import Section, Table

if TYPE_CHECKING:
    from ranktrace_evaluation.diagnosis.explain import Explanation, OperatorView

_PER_LINE = 5
_ACCOUNTS = 10
_TEXT = 80


def explain(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's name or id.")] = None,
    query: Annotated[str | None, typer.Option(metavar="ID", help="A query of RUN.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="ID", help="Any trace, instead of RUN and --query.")] = None,
    doc: Annotated[str | None, typer.Option(metavar="ID", help="Follow this document, judged or not.")] = None,
    k: Annotated[
        int | None, typer.Option(metavar="N", help="The last rank that counts.", show_default="the run's cut-off or 10")
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show which operator found, dropped or recovered each relevant document of one search."""
    from ranktrace_evaluation.diagnosis import explain as _explain

    result = _explain.explain(run, query, trace=trace, doc=doc, k=k, db=db)
    if json:
        emit(result)
    else:
        show_sections(sections(result, doc=doc is not None))


def sections(result: Explanation, *, doc: bool = False) -> Iterator[Section]:
    margins = {each.id: f" {each.margin.sentence}" for each in result.documents if each.margin}
    # The summary of one document is its account.
    alone = len(result.documents) == 1
    yield Section(sentences=[result.summary + (margins.get(result.documents[0].id, "") if alone else "")])
    query = " ".join(filter(None, (result.query_id, result.query and _quoted(result.query, 200))))
    yield Section(sentences=[f"{name} {value}" for name, value in (("query", query), ("trace", result.trace)) if value])
    subject = result.documents[0].id if doc else "relevant documents (#rank)" if result.documents else "first ids"
    rows = [_row(result, operator, doc) for operator in result.operators]
    yield Section(table=Table(("operator", "kind", "in", "out", subject), rows, right=(2, 3)))
    missed = [each.account + margins.get(each.id, "") for each in result.documents if each.cause != "delivered"]
    if alone or result.error is not None:
        missed = []
    elif len(missed) > _ACCOUNTS:
        missed[_ACCOUNTS:] = [f"--json has the other {len(missed) - _ACCOUNTS}; --doc ID follows any one."]
    yield Section(
        sentences=[*missed, *result.notes, *([] if result.documents else ["Follow any document with --doc ID."])]
    )


def _row(result: Explanation, operator: OperatorView, doc: bool) -> tuple[str, ...]:
    parents = {other.name: other.parent for other in result.operators}
    path = [operator.name]
    while (parent := parents.get(path[0])) is not None and parent not in path:
        path.insert(0, parent)
    sizes = [source.size for source in operator.inputs]
    return (
        " > ".join(path),
        operator.kind if operator.label == operator.name else "your code",
        "+".join("?" if size is None else str(size) for size in sizes),
        "" if operator.size is None else str(operator.size),
        "; ".join(_events(result, operator, doc)) or "-",
    )


def _events(result: Explanation, operator: OperatorView, doc: bool) -> list[str]:
    if operator.error is not None:
        return [f"FAILED: {operator.error}"]
    if operator.text is not None:
        return [_quoted(operator.text, _TEXT)]
    events = []
    if not result.documents:
        events.append(_few([candidate.id for candidate in operator.output]))
    elif doc:
        for rank in operator.present.values():
            score = operator.output[rank - 1].score
            where = f"rank {rank}" + ("" if score is None else f", score {score:.4g}")
            events.append(f"BACK at {where}" if operator.recovered else where)
        events += [f"DROPPED (came in at rank {rank})" for rank in operator.dropped.values()]
    else:
        kept = [f"{id} #{rank}" for id, rank in operator.present.items() if id not in operator.recovered]
        events.append(_few(kept))
        events.append(_few([f"{id} #{operator.present[id]}" for id in operator.recovered], "BACK "))
        events.append(_few([f"{id} (was #{rank})" for id, rank in operator.dropped.items()], "DROPPED "))
    if not operator.complete:
        events.append("not recorded in full")
    return list(filter(None, events))


def _few(items: Sequence[str], prefix: str = "") -> str:
    more = f" and {len(items) - _PER_LINE} more" if len(items) > _PER_LINE else ""
    return prefix + ", ".join(items[:_PER_LINE]) + more if items else ""


def _quoted(text: str, most: int) -> str:
    return '"' + shortened(" ".join(text.split()), most) + '"'
