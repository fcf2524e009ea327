"""Options that several commands share."""

from typing import Annotated

import typer

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH|URL",
        help="The store (a file, a folder/ or s3://bucket/prefix), or a running collector.",
        show_default=".ranktrace/traces.duckdb",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
