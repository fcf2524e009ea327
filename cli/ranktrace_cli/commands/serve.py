"""`ranktrace serve`: the collector and the explorer."""

import contextlib
import gc
import os
import signal
import sys
import time
from functools import partial
from shlex import quote

import typer

from ranktrace.internal import InputError
from ranktrace_cli.arguments import ServeArgs
from ranktrace_cli.commands.store import retention_of
from ranktrace_cli.output import say
from ranktrace_cli.units import milliseconds, size_in_bytes
from ranktrace_collector import INGEST_TOKEN, READ_TOKEN, is_segments
from ranktrace_collector.server import Access, serving
from ranktrace_dashboard.app import mount
from ranktrace_evaluation.findings.gauges import recent_shares


def serve(args: ServeArgs) -> None:
    ingest_token, read_token = (os.environ.get(name, "").strip() or None for name in (INGEST_TOKEN, READ_TOKEN))
    access = Access(args.host, ingest_token, read_token, args.no_auth, tuple(args.allow_host or ()), args.read_only)
    retention = retention_of(args)
    if (memory_bytes := size_in_bytes(args.memory, "--memory")) < 256 * 10**6:
        raise InputError("--memory must be at least 256MB")
    if not (window_ms := milliseconds(args.findings_window, "--findings-window")):
        raise InputError("--findings-window must be longer than zero, such as 1h")
    own, others = args.db[0] if args.db else None, (args.db or [])[1:]
    explorer = partial(mount, db=own, others=others, read_only=args.read_only, corpora=args.corpus or ())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        serving(
            own,
            access,
            port=args.port,
            grpc_port=args.grpc_port,
            retention=retention,
            memory=memory_bytes,
            mount=explorer,
            diagnose=partial(recent_shares, window_ms=window_ms),
        ) as running,
    ):
        # A request makes thousands of short-lived tuples and no cycles; looking for some took a tenth of ingest.
        gc.freeze()
        gc.set_threshold(50_000)
        say(f"Serving {running.place}{' read-only' if args.read_only else ''} at {running.url}")
        say("Open that address in a browser to explore it.")
        if running.grpc_port is not None:
            say(f"OTLP/gRPC is on port {running.grpc_port}")
        if access.accepts_changes:
            say(f'Send traces with rt.configure(endpoint="{running.url}"). Ctrl-C stops.')
            if ingest_token:
                say(f"Each sender needs the same {INGEST_TOKEN} in its environment.")
        elif not args.read_only:
            say(f"Only {READ_TOKEN} is set, so traces and changes sent here are refused. Set {INGEST_TOKEN} too.")
        if not args.read_only and is_segments(running.place):
            say(f"Reads slow down unless one process runs: ranktrace compact --db {quote(running.place)} --every 1m")
        sys.stdout.flush()
        # Not `join`: interrupted by a signal, it takes the thread for finished, and requests in hand would be cut.
        while running.thread.is_alive():
            time.sleep(0.2)
        raise typer.Exit(1)
