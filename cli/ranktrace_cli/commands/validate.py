"""`ranktrace validate`: everything that is wrong with a dataset."""

from __future__ import annotations

from typing import Annotated

import typer

from ranktrace_cli.options import Json
from ranktrace_cli.output import emit, say, working

_SHOWN_PER_KIND = 10


def validate(
    folder: Annotated[
        str | None, typer.Argument(metavar="[DATASET|SWEEP.yaml]", help="The same as --dataset, or a sweep's config.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="DIR", help="A BEIR folder, a file, beir/NAME or hf://OWNER/NAME.")
    ] = None,
    queries: Annotated[str | None, typer.Option(metavar="FILE", help="The queries.")] = None,
    qrels: Annotated[str | None, typer.Option(metavar="FILE", help="The judgments.")] = None,
    corpus: Annotated[str | None, typer.Option(metavar="PATH", help="A corpus, a folder or a snapshot.")] = None,
    split: Annotated[str, typer.Option(metavar="NAME", help="Which of the dataset's judgments to check.")] = "test",
    match_on: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The corpus field that judgments name, such as parent_id.")
    ] = None,
    match_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Its first group is the part of an id that judgments name.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List a dataset's duplicate ids, empty texts and judgments that match nothing, or a sweep's mistakes.

    Exits with 2 on any error.
    """
    from ranktrace._errors import InputError
    from ranktrace_evaluation.datasets import validate_dataset
    from ranktrace_evaluation.sentences import counted

    if folder is not None and folder.lower().endswith((".yaml", ".yml")):
        from ranktrace_cli.commands.sweep import check_config
        from ranktrace_experiments.sweeping.config import is_config

        if is_config(folder):
            if queries or qrels or corpus or match_on or match_pattern or split != "test":
                raise InputError("a sweep's config names the parts of its own dataset. Give only --dataset beside it.")
            return check_config(folder, dataset, as_json)
    if folder is not None and dataset is not None:
        raise InputError("two datasets were given. Validate one at a time.")
    with working("Validating"):
        result = validate_dataset(
            dataset if folder is None else folder,
            queries=queries,
            qrels=qrels,
            corpus=corpus,
            split=split,
            match_on=match_on,
            match_pattern=match_pattern,
        )
    if as_json:
        emit(result)
    else:
        for kind, count in result.counts.items():
            for problem in [problem for problem in result.problems if problem.kind == kind][:_SHOWN_PER_KIND]:
                say(f"{problem.severity}: {problem.message}")
            if count > _SHOWN_PER_KIND:
                say(f"... and {count - _SHOWN_PER_KIND:,} more of this kind ({kind.replace('_', ' ')}).")
        sizes = [
            (result.queries, "query", "queries"),
            (result.judged_queries, "judged query", "judged queries"),
            (result.judgments, "judgment", "judgments"),
            (result.documents, "document", "documents"),
        ]
        read = ", ".join(counted(count, one, many) for count, one, many in sizes if count is not None)
        found = f"{counted(result.error_count, 'error')}, {counted(result.warning_count, 'warning')}"
        say(f"{found if result.counts else 'No problems'}{' in ' if read else ''}{read}.")
        if result.judgments and result.documents is None:
            say("No corpus was read, so the judged document ids were not checked.")
    if not result.valid:
        raise typer.Exit(2)
