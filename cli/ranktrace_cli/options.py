"""Options that several commands share."""

from __future__ import annotations

import contextlib
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ranktrace_cli.output import say

if TYPE_CHECKING:
    from ranktrace_integrations.language_models import LanguageModel, Usage
    from ranktrace_replay import Code, Traffic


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


Ray = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS|local", help="Share the work among a Ray cluster's workers.")
]


def say_workers(workers: int | None, *, timed: bool = False) -> None:
    from ranktrace_evaluation.formats import counted

    if workers:
        times = ", and was timed there" if timed else ""
        say(f"\nRan on {counted(workers, 'Ray worker')}{times}.")


_TRAFFIC = "Production traces, in place of a run"
_LIVE = "Running the real code"

Run = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's name or id.")]
OneMetric = Annotated[
    str | None, typer.Option("--metric", metavar="M", help="The metric.", show_default="the run's first")
]
Service = Annotated[str | None, typer.Option(metavar="NAME", help="This service's.", rich_help_panel=_TRAFFIC)]
Pipeline = Annotated[str | None, typer.Option(metavar="NAME", help="This pipeline's.", rich_help_panel=_TRAFFIC)]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN", help="From an age, such as 2h, or an ISO time (UTC by default).", rich_help_panel=_TRAFFIC
    ),
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Up to an age or a time.", rich_help_panel=_TRAFFIC)]
Limit = Annotated[int | None, typer.Option(metavar="N", help="Only the newest N.", rich_help_panel=_TRAFFIC)]
Live = Annotated[bool, typer.Option("--live", help="Run the real pipeline with each change.", rich_help_panel=_LIVE)]
Callable = Annotated[
    str | None,
    typer.Option(
        "--callable",
        metavar="MODULE:CALLABLE",
        help="The pipeline.",
        show_default="the one given to evaluate here",
        rich_help_panel=_LIVE,
    ),
]
Queries = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The queries' raw text, if the file has moved.", rich_help_panel=_LIVE),
]
Generate = Annotated[bool, typer.Option("--generate", help="Generate answers too.", rich_help_panel=_LIVE)]
Restart = Annotated[bool, typer.Option("--restart", help="Do not resume an interrupted replay.", rich_help_panel=_LIVE)]


def source(
    run: str | None, service: str | None, pipeline: str | None, since: str | None, until: str | None, limit: int | None
) -> str | Traffic:
    from ranktrace.internal import InputError
    from ranktrace_replay import Traffic

    traffic = Traffic(
        service=service, pipeline=pipeline, since=_time(since, "--since"), until=_time(until, "--until"), limit=limit
    )
    if (run is None) == (traffic == Traffic()):
        raise InputError("name either a run, or production traces by --service, --pipeline, --since or --limit.")
    return traffic if run is None else run


def code(runs_code: bool, callable: str | None, queries: Path | None, generate: bool, restart: bool) -> Code:
    from ranktrace.internal import InputError
    from ranktrace_replay import Code

    chosen = Code(callable=callable, queries=queries, generate=generate, restart=restart)
    if chosen != Code() and not runs_code:
        raise InputError("--callable, --queries, --generate and --restart are for running the real code. Add --live.")
    return chosen


def _time(text: str | None, option: str) -> datetime | None:
    from ranktrace_evaluation.datasets import parse_time

    if text is None:
        return None
    # `3600` is an age that lacks its unit, and no year.
    if len(text.strip()) > 4:
        with contextlib.suppress(ValueError):
            return parse_time(text)
    return datetime.now(UTC) - timedelta(milliseconds=milliseconds(text, f"{option}, unless given an ISO time,"))


_TEXTS, _MODEL = "Texts", "Language model"


def _option(panel: str, flag: str, metavar: str | None, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel)


Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs' names or ids.")]
Dataset = Annotated[str | None, _option(_TEXTS, "--dataset", "SOURCE", "Where the queries and the corpus are.")]
Split = Annotated[str, _option(_TEXTS, "--split", "NAME", "Which of the dataset's queries.")]
QueryTexts = Annotated[Path | None, _option(_TEXTS, "--queries", "FILE", "The queries, if the traces' were redacted.")]
Corpus = Annotated[Path | None, _option(_TEXTS, "--corpus", "PATH", "A corpus, or a folder of text.")]
MODEL = _option(_MODEL, "--model", "PROVIDER:NAME", "openai, openrouter, gemini, anthropic, ollama, vllm or local.")
BaseUrl = Annotated[str | None, _option(_MODEL, "--base-url", "URL", "In place of the provider's.")]
KeyEnv = Annotated[str | None, _option(_MODEL, "--api-key-env", "NAME", "The variable that holds the key.")]
MaxTokens = Annotated[int | None, _option(_MODEL, "--max-tokens", "N", "The longest reply.")]
InputPrice = Annotated[float | None, _option(_MODEL, "--input-price", "PRICE", "Of a million tokens read.")]
OutputPrice = Annotated[float | None, _option(_MODEL, "--output-price", "PRICE", "Of a million tokens written.")]
Concurrency = Annotated[int, _option(_MODEL, "--concurrency", "N", "Calls in flight at once.")]
NoCache = Annotated[bool, _option(_MODEL, "--no-cache", None, "Neither read nor keep replies.")]


def language_model(
    name: str,
    base_url: str | None,
    api_key_env: str | None,
    max_tokens: int | None,
    input_price: float | None,
    output_price: float | None,
    no_cache: bool,
) -> LanguageModel:
    from ranktrace_integrations.language_models import LanguageModel

    return LanguageModel(
        name,
        base_url=base_url,
        api_key_env=api_key_env,
        max_tokens=max_tokens,
        input_price=input_price,
        output_price=output_price,
        cache=not no_cache,
    )


def spending(usage: Usage) -> str:

    from ranktrace_evaluation.formats import amount, counted

    text = f"The judge gave {counted(usage.replies, 'reply', 'replies')}"
    if usage.cached == usage.replies:
        return f"{text}, all from the cache."
    text += f", {usage.cached:,} from the cache" if usage.cached else ""
    if usage.input_tokens is None or usage.output_tokens is None:
        return f"{text}; the service did not count its tokens."
    cost = "" if usage.cost is None else f", at a cost of {amount(usage.cost)}"
    return f"{text}; it read {usage.input_tokens:,} tokens and wrote {usage.output_tokens:,}{cost}."


_MILLISECONDS = {"s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_BYTES = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}


def _parse(text: str, units: dict[str, int], problem: str) -> int:
    from ranktrace.internal import InputError

    found = re.fullmatch(r"\s*([0-9]{1,6}(?:\.[0-9]+)?)\s*([a-zA-Z]+)\s*", text)
    if not found or found[2] not in units:
        raise InputError(problem)
    return int(float(found[1]) * units[found[2]])


def milliseconds(text: str, option: str) -> int:
    # Case counts here: someone who means months by `3M` must not get minutes.
    return _parse(text, _MILLISECONDS, f"{option} takes a number and s, m, h, d or w, such as 30d; not {text!r}")


def size_in_bytes(text: str, option: str) -> int:
    return _parse(text.lower(), _BYTES, f"{option} takes a number and MB, GB or TB, such as 20GB; not {text!r}")


def readable_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def local_time(nanoseconds: int) -> str:
    """With its offset, since `--since` would take a time with none for UTC."""
    return datetime.fromtimestamp(nanoseconds // 10**9).astimezone().isoformat(" ")
