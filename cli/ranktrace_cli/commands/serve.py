"""`ranktrace serve` and `mcp`: the servers for a browser and for a coding agent."""

import contextlib
import gc
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from ranktrace_cli.commands.store import MaxAge, MaxSize, retention_of
from ranktrace_cli.options import Db, size_in_bytes
from ranktrace_cli.output import say


def serve(
    db: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH|URL",
            help="The store: a file, a folder/ or s3://bucket/prefix. "
            "Repeat it to show more stores, or collectors' URLs, in the explorer.",
            show_default=".ranktrace/traces.duckdb",
        ),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs tokens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 4318,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Also receive OTLP/gRPC, usually on 4317.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that clients use for this collector.")
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Listen beyond loopback without tokens.")] = False,
    read_only: Annotated[bool, typer.Option("--read-only", help="Receive and change nothing.")] = False,
    max_age: MaxAge = None,
    max_size: MaxSize = None,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="For DuckDB's cache and queries.")] = "512MiB",
) -> None:
    """Explore runs and traces in a browser, receive traces over OTLP, and share the store with other commands.

    Tokens are read from RANKTRACE_INGEST_TOKEN and RANKTRACE_READ_TOKEN.
    """
    from ranktrace.internal import InputError
    from ranktrace_collector import INGEST_TOKEN, READ_TOKEN, is_segments
    from ranktrace_collector.server import Access, serving
    from ranktrace_dashboard.app import mount

    ingest_token, read_token = (os.environ.get(name, "").strip() or None for name in (INGEST_TOKEN, READ_TOKEN))
    access = Access(host, ingest_token, read_token, no_auth, tuple(allow_host or ()), read_only)
    retention = retention_of(max_age, max_size)
    if (memory_bytes := size_in_bytes(memory, "--memory")) < 256 * 10**6:
        raise InputError("--memory must be at least 256MB")
    own, others = db[0] if db else None, (db or [])[1:]
    explorer = partial(mount, db=own, others=others, read_only=read_only)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        serving(
            own, access, port=port, grpc_port=grpc_port, retention=retention, memory=memory_bytes, mount=explorer
        ) as running,
    ):
        # A request makes thousands of short-lived tuples and no cycles; looking for some took a tenth of ingest.
        gc.freeze()
        gc.set_threshold(50_000)
        say(f"Serving {running.place}{' read-only' if read_only else ''} at {running.url}")
        say("Open that address in a browser to explore it.")
        if running.grpc_port is not None:
            say(f"OTLP/gRPC is on port {running.grpc_port}")
        if access.accepts_changes:
            say(f'Send traces with rt.configure(endpoint="{running.url}"). Ctrl-C stops.')
        elif not read_only:
            say(f"Only {READ_TOKEN} is set, so traces and changes sent here are refused. Set {INGEST_TOKEN} too.")
        if not read_only and is_segments(running.place):
            say(f"Reads slow down unless one process runs: ranktrace compact --db {quote(running.place)} --every 1m")
        sys.stdout.flush()
        # Not `join`: interrupted by a signal, it takes the thread for finished, and requests in hand would be cut.
        while running.thread.is_alive():
            time.sleep(0.2)
        raise typer.Exit(1)


def mcp(
    path: Annotated[
        Path, typer.Argument(metavar="[PATH]", help="The project's folder. Tools stay inside it.")
    ] = Path(),
    db: Db = None,
) -> None:
    """Serve the Model Context Protocol on stdin and stdout, for a coding agent."""
    from ranktrace.internal import require_extra

    require_extra("mcp", "mcp", "libcst")
    from ranktrace_cli.mcp.server import serve

    serve(path, db)
