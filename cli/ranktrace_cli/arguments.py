"""What each command takes: one class a command, whose docstring and attributes are its `--help`.

They are apart from `ranktrace_cli.commands`, which does the work, so that `--help` imports nothing but Typer.
Commands share options by inheriting them.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import typer

PHASES = ("plan", "diff", "apply", "verify", "revert")
_REQUIRED = ...
_DATA, _SCORING, _CALLING, _SERVICE, _RECORD = "Data", "Scoring", "Calling", "HTTP service", "For the record"
_TRAFFIC, _LIVE = "Production traces, in place of a run", "Running the real code"
_TEXTS, _MODEL = "Texts", "Language model"
_RUN = "A run's name or id."
_PROVIDERS = "openai, openrouter, gemini, anthropic, ollama, vllm or local."
_SPLIT = "A folder's split, or the rows to use, as in test,locale=us."
_COLUMN = "Which column holds a field, as in doc_id=sku or query=Question. Repeatable."
_GRADE = "The number of a worded grade, as in Exact=2. Repeatable."
_ANY_METRIC = "Compute this metric from the stored rankings. Repeatable."


def argument(metavar: str, help: str, default: object = _REQUIRED, **checks: Any) -> Any:
    return typer.Argument(default, metavar=metavar, help=help, **checks)


def option(metavar: str, help: str, under: str | None = None, *, default: object = None, **more: Any) -> Any:
    """`under` is its heading in `--help`."""
    return typer.Option(default, metavar=metavar, help=help, rich_help_panel=under, **more)


def flag(help: str, under: str | None = None) -> Any:
    return typer.Option(False, help=help, rich_help_panel=under)


class Args(SimpleNamespace):
    """An instance holds the values that were given."""

    @classmethod
    def signature(cls) -> inspect.Signature:
        """For Typer: a class's own attributes, and then those that it inherits."""
        found: dict[str, inspect.Parameter] = {}
        for owner in cls.__mro__:
            for name, kind in inspect.get_annotations(owner, eval_str=True).items():
                declared = getattr(cls, name)
                if isinstance(declared, typer.models.OptionInfo):
                    # Unless it is told the spelling, Typer adds a --no-NAME to each flag.
                    declared.param_decls = ["--" + name.replace("_", "-")]
                parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=declared, annotation=kind)
                found.setdefault(name, parameter)
        arguments_first = sorted(found.values(), key=lambda each: isinstance(each.default, typer.models.OptionInfo))
        return inspect.Signature(arguments_first)

    def given(self, *names: str) -> list[str]:
        """Those of these options that it has and that are not at their default, as words of a command line."""
        words = []
        for name in names:
            if (value := vars(self).get(name)) is not None and value != getattr(type(self), name).default:
                spelt = "--" + name.replace("_", "-")
                values = value if isinstance(value, list | tuple) else [value]
                words += [spelt] if value is True else [word for each in values for word in (spelt, str(each))]
        return words


class JsonArgs(Args):
    json: bool = flag("Print one JSON object.")


class DbArgs(Args):
    db: str | None = option(
        "PATH|URL",
        "The store (a file, a folder/ or s3://bucket/prefix), or a running collector.",
        show_default=".ranktrace/traces.duckdb",
    )


class StoreArgs(DbArgs, JsonArgs):
    """Of a command that uses the store and has a result."""


class RayArgs(StoreArgs):
    ray: str | None = option("ADDRESS|local", "Share the work among a Ray cluster's workers.")


class RetentionArgs(Args):
    max_age: str | None = option("AGE", "Delete production traces older than 12h, 30d...")
    max_size: str | None = option("SIZE", "Delete the oldest production traces beyond 500MB, 20GB...")


class WhatIfArgs(StoreArgs):
    run: str | None = argument("[RUN]", _RUN, None)
    live: bool = flag("Run the real pipeline with each change.", _LIVE)
    callable: str | None = option(
        "MODULE:CALLABLE", "The pipeline.", _LIVE, show_default="the one given to evaluate here"
    )
    queries: Path | None = option("FILE", "The queries' raw text, if the file has moved.", _LIVE)
    column: list[str] | None = option("FIELD=NAME", _COLUMN, _LIVE)
    generate: bool = flag("Run `generate` operators too.", _LIVE)
    restart: bool = flag("Do not resume an interrupted replay.", _LIVE)
    service: str | None = option("NAME", "Only this service's searches.", _TRAFFIC)
    pipeline: str | None = option("NAME", "Only this pipeline's searches.", _TRAFFIC)
    version: str | None = option("VERSION", "Only this version, or a revision such as index=7.", _TRAFFIC)
    since: str | None = option("WHEN", "Start this long ago, as in 2h, or at an ISO time (UTC by default).", _TRAFFIC)
    until: str | None = option("WHEN", "End this long ago, or at an ISO time.", _TRAFFIC)
    limit: int | None = option("N", "Only the newest N.", _TRAFFIC)


class WeighingArgs(StoreArgs):
    latency_budget_ms: float | None = option("N", "Choose among the pipelines whose p95 latency is at most N ms.")
    csv: Path | None = option("FILE", "Write one row for each pipeline.")
    plot: Path | None = option("FILE.svg", "Draw quality against latency.")


class ModelArgs(StoreArgs):
    dataset: str | None = option("SOURCE", "Where the queries and the corpus are.", _TEXTS)
    split: str = option("NAME", _SPLIT, _TEXTS, default="test")
    queries: Path | None = option("FILE", "The queries' texts, if the stored ones were redacted.", _TEXTS)
    column: list[str] | None = option("FIELD=NAME", _COLUMN, _TEXTS)
    corpus: Path | None = option("PATH", "A corpus, or a folder of text.", _TEXTS)
    base_url: str | None = option("URL", "The API's address, in place of the provider's.", _MODEL)
    api_key_env: str | None = option("NAME", "The environment variable that holds the API key.", _MODEL)
    max_tokens: int | None = option("N", "The longest reply.", _MODEL)
    input_price: float | None = option("PRICE", "The price of a million input tokens.", _MODEL)
    output_price: float | None = option("PRICE", "The price of a million output tokens.", _MODEL)
    concurrency: int = option("N", "Calls in flight at once.", _MODEL, default=4)
    no_cache: bool = flag("Do not reuse or cache the model's replies.", _MODEL)


class DemoArgs(StoreArgs):
    """Start here: trace a two-hop search over a synthetic wiki, find what loses its answers, and fix it."""


class DiagnoseArgs(RayArgs):
    """Say which operator is not doing its job, or behaves differently than before. It needs no labels and no rules.

    Without RUN it checks production searches. Exits with 1 if it finds a fault that is not accepted.
    """

    run: str | None = argument("[RUN]", _RUN, None)
    accept: list[str] | None = option("CHECK:OPERATOR", "Mark a finding as by design, in the store. Repeatable.")
    unaccept: list[str] | None = option("CHECK:OPERATOR", "Undo an --accept. Repeatable.")
    service: str | None = option("NAME", "Only this service's searches.", _TRAFFIC)
    pipeline: str | None = option("NAME", "Only this pipeline's searches.", _TRAFFIC)
    version: str | None = option("VERSION", "Only this version, or a revision such as index=7.", _TRAFFIC)
    since: str | None = option("WHEN", "Start this long ago, as in 2h, or at an ISO time (UTC by default).", _TRAFFIC)
    until: str | None = option("WHEN", "End this long ago, or at an ISO time.", _TRAFFIC)


class ServeArgs(RetentionArgs):
    """Explore runs and traces in a browser, receive traces over OTLP, and share the store with other commands.

    Tokens are read from RANKTRACE_INGEST_TOKEN and RANKTRACE_READ_TOKEN.
    """

    db: list[str] | None = option(
        "PATH|URL",
        "The store: a file, a folder/ or s3://bucket/prefix. "
        "Repeat it to show more stores, or collectors' URLs, in the explorer.",
        show_default=".ranktrace/traces.duckdb",
    )
    corpus: list[Path] | None = option(
        "PATH", "A corpus, or a folder of text, whose documents the explorer shows. None of it is stored. Repeatable."
    )
    host: str = option("ADDRESS", "Where to listen. Any address but loopback needs tokens.", default="127.0.0.1")
    port: int = option("N", "The HTTP port; 0 takes any free one.", default=4318, min=0, max=65535)
    grpc_port: int | None = option("N", "Also receive OTLP/gRPC, usually on 4317.", min=0, max=65535)
    allow_host: list[str] | None = option("NAME", "Another name that clients use for this collector.")
    no_auth: bool = flag("Listen beyond loopback without tokens.")
    read_only: bool = flag("Receive and change nothing.")
    memory: str = option("SIZE", "The memory for DuckDB's cache and queries.", default="512MiB")
    findings_window: str = option("AGE", "How far back /metrics looks for findings.", default="1h")


class IntegrateArgs(StoreArgs):
    """Instrument a project: plan the decorators, apply them, verify them on real traces, or revert.

    verify exits 0 if the project is ready, and 1 if not.
    """

    path: Path = argument("PATH", "The project's folder. Nothing outside it is edited.")
    phase: str = argument("[PHASE]", f"One of: {', '.join(PHASES)}.", "plan")
    call: str | None = option("MODULE:CALLABLE", "For plan and verify: run real searches with this.")
    query: list[str] | None = option("TEXT", "A query for --call. Repeatable.")
    timeout: float = option("SECONDS", "The time limit for all of --call, including its import.", default=300)
    force: bool = flag("For plan: replace a plan that you have edited.")


class McpArgs(DbArgs):
    """Serve the Model Context Protocol on stdin and stdout, for a coding agent."""

    path: Path = argument("[PATH]", "The project's folder. Tools stay inside it.", Path())


class ImportArgs(StoreArgs):
    """Store the searches in OTLP files: OpenInference, OpenTelemetry GenAI, OpenLLMetry or ranktrace's own."""

    files: list[Path] = argument(
        "FILE...", "Protobuf, JSON or JSON Lines; plain, gzip or zstd.", exists=True, dir_okay=False
    )


class EvaluateArgs(RayArgs):
    """Run labelled queries through a pipeline, and score its result and each of its operators."""

    target: str | None = argument("[TARGET]", "MODULE:CALLABLE, path/to/file.py:callable, or a service's URL.", None)
    dataset: str | None = option("SOURCE", "A BEIR folder, one file, beir/NAME or hf://OWNER/NAME.", _DATA)
    split: str = option("NAME", _SPLIT, _DATA, default="test")
    queries: Path | None = option("FILE", "The queries' ids and texts.", _DATA)
    qrels: Path | None = option("FILE", "The judgments.", _DATA)
    column: list[str] | None = option("FIELD=NAME", _COLUMN, _DATA)
    grade: list[str] | None = option("WORD=N", _GRADE, _DATA)
    corpus: Path | None = option("PATH", "A corpus, a folder or a snapshot, to check judgments against.", _DATA)
    limit: int | None = option("N", "Only the first N judged queries.", _DATA)
    trec_run: Path | None = option("FILE", "Score this run file instead of a TARGET.", _DATA)
    no_store: bool = flag("Only print a run file's metrics, which is faster.", _DATA)
    metric: list[str] | None = option("M", "Such as ndcg@10 or recall@100. Repeatable.", _SCORING)
    match_on: list[str] | None = option("NAME", "The fields that judgments name, as in url or file,page.", _SCORING)
    match_pattern: str | None = option("REGEX", "The part of an id that judgments name, as in '(.*)#'.", _SCORING)
    exclude_query_id: bool = flag("Skip a result whose id is the query's.", _SCORING)
    approved_only: bool = flag("Leave out judgments that await review.", _SCORING)
    include_unjudged: bool = flag("Also run queries with no judgments, for `judge` to label.", _SCORING)
    k: int | None = option("N", "Ask the target for this many results, as its `k`.", _CALLING)
    concurrency: int = option("N", "Queries in flight at once.", _CALLING, default=1)
    timeout: float | None = option(
        "SECONDS", "Fail a query after this long. Only a service has a default: 30.", _CALLING
    )
    retries: int = option("N", "Further tries for a failed call.", _CALLING, default=0)
    warmup: int = option("N", "Score the first N calls, but do not time them.", _CALLING, default=0)
    seed: int | None = option("N", "Seed random, NumPy and PyTorch.", _CALLING)
    resume: bool = flag("Go on from where this command was stopped.", _CALLING)
    header: list[str] | None = option("'NAME: VALUE'", "Send this header. Repeatable.", _SERVICE)
    field: list[str] | None = option(
        "NAME=PATH", "Where query, k, filters, results, id or score is in the JSON.", _SERVICE
    )
    name: str | None = option("NAME", "The run's name; else the target's.", _RECORD)
    tag: list[str] | None = option("TAG", "Tag the run. Repeatable.", _RECORD)
    notes: str | None = option("TEXT", "What this run is for.", _RECORD)
    revision: list[str] | None = option(
        "KIND=VALUE", "Note the version, corpus, index or model that it ran on.", _RECORD
    )
    index_incomplete: bool = flag("Note that the index lacks part of the corpus.", _RECORD)
    cost_per_query: float | None = option("PRICE", "A price for each search, added to the operators' own.", _RECORD)


class ExplainArgs(StoreArgs):
    """Show which operator found, dropped or recovered each relevant document of one search.

    With --doc, say why that document does not come up.
    """

    run: str | None = argument("[RUN]", _RUN, None)
    query: str | None = option("ID|TEXT", "A query's id in RUN. With --callable and no RUN, a text to search for.")
    trace: str | None = option("ID", "A trace's id, instead of RUN and --query.")
    doc: str | None = option("ID", "Follow this document, judged or not.")
    k: int | None = option("N", "The last rank that counts.", show_default="the run's cut-off or 10")
    corpus: Path | None = option("PATH", "A corpus to look --doc up in.", show_default="the run's")
    live: bool = flag("Search each lane deeper for --doc, and find a change that delivers it.", _LIVE)
    callable: str | None = option(
        "MODULE:CALLABLE", "The pipeline. It implies --live.", _LIVE, show_default="the one given to evaluate here"
    )
    depth: int | None = option("N", "The most candidates to ask a lane for.", _LIVE, show_default="10,000")
    queries: Path | None = option("FILE", "The queries' raw text, if the file has moved.", _LIVE)
    column: list[str] | None = option("FIELD=NAME", _COLUMN, _LIVE)
    generate: bool = flag("Run `generate` operators too.", _LIVE)


class RunsArgs(StoreArgs):
    """List runs side by side, newest first."""

    names: list[str] | None = argument("[RUN]...", "Only these, in this order.", None)
    metric: list[str] | None = option("M", _ANY_METRIC)
    tag: list[str] | None = option("TAG", "Only runs with this tag.")
    limit: int | None = option("N", "Only the newest N.", min=1)
    csv: bool = flag("Print CSV.")
    markdown: bool = flag("Print Markdown.")


class ReportArgs(StoreArgs):
    """Show one run in full, or export it."""

    run: str = argument("RUN", _RUN)
    file: Path | None = argument("[FILE]", "Write here, in the format that its suffix names.", None)
    metric: list[str] | None = option("M", _ANY_METRIC)
    csv: bool = flag("CSV, one row a query.")
    markdown: bool = flag("Print Markdown.")
    html: bool = flag("One page that works offline.")
    trec: bool = flag("The rankings, as a TREC run.")


class ValidateArgs(JsonArgs):
    """List a dataset's duplicate ids, empty texts and judgments that match nothing, or a sweep's mistakes.

    Exits with 2 on any error.
    """

    folder: str | None = argument("[DATASET|SWEEP.yaml]", "The same as --dataset, or a sweep's config.", None)
    dataset: str | None = option("DIR", "A BEIR folder, a file, beir/NAME or hf://OWNER/NAME.")
    queries: str | None = option("FILE", "The queries.")
    qrels: str | None = option("FILE", "The judgments.")
    column: list[str] | None = option("FIELD=NAME", _COLUMN)
    grade: list[str] | None = option("WORD=N", _GRADE)
    corpus: str | None = option("PATH", "A corpus, a folder or a snapshot.")
    split: str = option("NAME", _SPLIT, default="test")
    match_on: list[str] | None = option("FIELD", "The corpus fields that judgments name: url, or file,page.")
    match_pattern: str | None = option("REGEX", "The part of an id that judgments name, as in '(.*)#'.")


class SnapshotArgs(JsonArgs):
    """Record a corpus by content hash, compare it with an earlier one, and find stale judgments."""

    corpus: Path = argument("CORPUS", "A corpus file, a folder of text and Markdown, or a snapshot.")
    out: Path | None = option("FILE", "Save the snapshot, as JSONL.")
    since: Path | None = option("SNAPSHOT", "Show what changed since this one.")
    qrels: Path | None = option("FILE", "Check these judgments' pinned evidence.")
    column: list[str] | None = option("FIELD=NAME", _COLUMN)
    grade: list[str] | None = option("WORD=N", _GRADE)
    pin: Path | None = option("FILE", "Write --qrels as JSONL, with each document's hash.")


class ReplayArgs(WhatIfArgs, RayArgs):
    """Replay traces with an operator removed or changed, and say how far the answer can be trusted.

    Each query's answer is exact, bounded, inferred (probable, but untested), observed or not_replayable.
    """

    without: list[str] | None = option("OP", "Remove this operator. Repeatable.")
    set: list[str] | None = option(
        "OP.PARAM=V",
        "Set a parameter, as in fusion.k=50, or a fusion's method (rrf, rrf10, sum, minmax, max or zscore) "
        "and weights, as in fusion.rule=zscore:0.3,0.7. Repeatable.",
    )
    metric: list[str] | None = option("M", "The metric. Repeatable.", show_default="the run's first")
    query: list[str] | None = option("ID", "Answer only for this query, or production trace.")
    audit: int = option("N", "Test the offline answers against N live runs.", default=0, min=0, show_default=False)


class AttributeArgs(WhatIfArgs, RayArgs):
    """Show what each operator earns: the effect of removing it alone, and its Shapley value."""

    metric: str | None = option("M", "The metric.", show_default="the run's first")
    by: list[str] | None = option("KEY", "Slice by this key of the queries' metadata.")


class SuggestArgs(WhatIfArgs):
    """Look for one change that raises the metric, or saves time without harm; confirm it on held-out queries."""

    metric: str | None = option("M", "The metric.", show_default="the run's first")
    margin: float = option("X", "How much of the metric a faster change may lose.", default=0.02)


class CompareArgs(StoreArgs):
    """Decide whether a run may replace a baseline, and say why quality moved.

    Exits 0 for PASS, 1 for FAIL, 3 for HOLD (inconclusive) and 4 for BLOCK (missing evidence).
    """

    baseline: str = argument("BASELINE", "A run's name or id, or a baseline file.")
    candidate: str = argument("CANDIDATE", "The run that would replace it.")
    policy: Path | None = option("FILE", "The checks, in YAML.", show_default="ndcg@10 may fall by 0.02")
    fail_on: list[str] | None = option(
        "VERDICTS", "The verdicts that fail the build, or none.", show_default="fail,hold,block"
    )
    markdown: Path | None = option("FILE", "Also write the report for a pull request.")
    junit: Path | None = option("FILE", "Also write the report as JUnit XML.")
    html: Path | None = option("FILE", "Also write the report as one offline page.")


class BaselineArgs(StoreArgs):
    """Save a run as one file, which `compare` takes in its place on any machine."""

    run: str = argument("RUN", _RUN)
    file: Path = argument("FILE", "The file to write, such as main.baseline. An older baseline is replaced.")


class InitArgs(JsonArgs):
    """Write starter configs for `sweep`, with sample data."""

    folder: Path = argument("[FOLDER]", "Where to write.", Path())
    schema: bool = flag("Only print the JSON Schema of a config.")


class SweepArgs(WeighingArgs, RayArgs):
    """Run the pipelines of a config on your data, and weigh their quality, latency and cost."""

    config: str = argument("FILE.yaml", "The sweep's config. `ranktrace init` writes one.")
    dataset: str | None = option("DIR", "Use this dataset in place of the config's.")
    no_cache: bool = flag("Make every index and every call afresh.")
    resume: bool = flag("Go on from where the same sweep was stopped.")


class TradeoffsArgs(WeighingArgs):
    """Weigh a stored sweep's quality against its latency and cost."""

    sweep: str = argument("SWEEP", "A sweep's name or id.")
    min_gain: float = option("X", "Choose a slower pipeline only if it gains this much.", default=0.0)
    metric: str | None = option("M", "The metric that decides.", show_default="the sweep's first")
    effects_csv: Path | None = option("FILE", "Write what each stage adds.")


class JudgeArgs(ModelArgs):
    """Have a language model label the runs' top results, and store a model-labelled copy of each run."""

    runs: list[str] = argument("RUN...", "Runs' names or ids, or one sweep's.")
    model: str = option("PROVIDER:NAME", _PROVIDERS, _MODEL, default=_REQUIRED)
    depth: int = option("N", "Judge each run's top N.", default=10)
    only_unjudged: bool = flag("Keep people's judgments, and fill the gaps.")
    prompt: Path | None = option("FILE", "Your own prompt, with {query} and {document} in it.")
    metric: list[str] | None = option("M", "Score the copies on this metric. Repeatable.")
    save_qrels: Path | None = option(
        "FILE.jsonl", "Also write the labels, marked as the model's, for evaluate --qrels."
    )


class AnswersArgs(ModelArgs):
    """Score the answers of runs that end in a `generate` operator, with their tokens and cost."""

    runs: list[str] = argument("RUN...", "Runs' names or ids.")
    metric: list[str] | None = option(
        "M", "token_f1, exact_match, faithfulness, answer_relevancy, correctness, or MODULE:FUNCTION. Repeatable."
    )
    model: str | None = option("PROVIDER:NAME", _PROVIDERS, _MODEL)


class DifficultyTrainArgs(StoreArgs):
    """Learn which of a run's queries are hard, and keep the model for every run on its dataset."""

    run: str = argument("RUN", _RUN)
    metric: str | None = option("M", "The metric that says what is hard.", show_default="the run's first")
    below: float = option("X", "A query is hard if it scores less than this.", default=0.5)


class DifficultyReportArgs(StoreArgs):
    """Show how good the model is, and this run's recall by predicted difficulty."""

    run: str = argument("RUN", _RUN)


class DifficultyPredictArgs(StoreArgs):
    """Give the chance that each query is hard, by the model of this run's dataset."""

    run: str = argument("RUN", _RUN)
    texts: list[str] | None = argument("[QUERY]...", "By default, the run's own queries.", None)
    queries: Path | None = option("FILE", "A file of queries.")
    column: list[str] | None = option("FIELD=NAME", _COLUMN)


class TracesArgs(StoreArgs):
    """List the newest traces."""

    service: str | None = option("NAME", "Only this service's searches.")
    pipeline: str | None = option("NAME", "Only this pipeline's searches.")
    version: str | None = option("VERSION", "Only this version, or a revision such as index=7.")
    since: str | None = option("AGE", "Only the last 15m, 2h, 7d...")
    limit: int = option("N", "How many to list.", default=20, min=0, max=100_000)


class HealthArgs(StoreArgs):
    """Show what each service recorded, sampled out and lost."""

    service: str | None = option("NAME", "Only this service.")


class QueriesArgs(StoreArgs):
    """Write a sample of the distinct queries of production, for `evaluate --include-unjudged` and `judge`."""

    file: Path = argument("FILE.jsonl", "A new file.")
    service: str | None = option("NAME", "Only this service's searches.")
    pipeline: str | None = option("NAME", "Only this pipeline's searches.")
    version: str | None = option("VERSION", "Only this version, or a revision such as index=7.")
    since: str | None = option("WHEN", "Start this long ago, as in 2h, or at an ISO time (UTC by default).")
    until: str | None = option("WHEN", "End this long ago, or at an ISO time.")
    limit: int = option("N", "How many queries.", default=200)
    seed: int = option("N", "Another seed draws another sample.", default=0)


class SqlArgs(StoreArgs):
    """Query the views searches, operators, candidates and feedback."""

    query: str = argument("QUERY", "One SELECT in DuckDB's SQL; - reads it from stdin.")
    limit: int = option("N", "Print at most this many rows; 0 for all.", default=1000, min=0)


class PruneArgs(RetentionArgs, StoreArgs):
    """Delete old production traces. Labelled runs are kept."""


class DeleteArgs(StoreArgs):
    """Delete traces by id, by document or by run, with all that is kept about them.

    When it ends, their bytes are gone. If it was interrupted, run it again.
    """

    trace: list[str] | None = option("ID", "This trace.")
    doc: list[str] | None = option("ID", "Every trace that holds this document.")
    run: list[str] | None = option("NAME|ID", "This run.")
    with_runs: bool = flag("Also delete, whole, the labelled runs that this touches.")


class CompactArgs(JsonArgs):
    """Merge a store's segments, and free the space of what was deleted.

    It is safe to kill, and to run beside collectors and readers.
    """

    db: str = option("FOLDER|s3://...", "A store of segments.", default=_REQUIRED)
    every: str | None = option("AGE", "Repeat at this interval, such as 1m, until stopped.")
    grace: str = option("AGE", "How long replaced segments stay for readers.", default="5m")


class BackupArgs(StoreArgs):
    """Copy the store to a new file or to new segments, even while it is served."""

    to: str = argument("TO", "A new file, or a new folder/ or s3://bucket/prefix.")


class ExportArgs(StoreArgs):
    """Write the SQL views as Parquet files."""

    folder: Path = argument("FOLDER", "A new or empty folder.")
