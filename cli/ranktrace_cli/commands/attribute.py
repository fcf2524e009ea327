"""`ranktrace attribute`: what each operator earns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import replay_options as options
from ranktrace_cli import replay_output as parts
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, working
from ranktrace_cli.ray_options import Ray, say_workers

if TYPE_CHECKING:
    from ranktrace_replay.results import Attribution, Contribution


def attribute(
    run: options.Run = None,
    metric: options.OneMetric = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Slice by this key of the queries' metadata.")
    ] = None,
    live: options.Live = False,
    callable: options.Callable = None,
    queries: options.Queries = None,
    generate: options.Generate = False,
    restart: options.Restart = False,
    service: options.Service = None,
    pipeline: options.Pipeline = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = None,
    ray: Ray = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show what each operator earns: the effect of removing it alone, and its Shapley value."""
    import ranktrace_replay

    with working("attributing") as progress:
        result = ranktrace_replay.attribute(
            options.source(run, service, pipeline, since, until, limit),
            metric=metric,
            by=by or (),
            live=live,
            code=options.code(live, callable, queries, generate, restart),
            ray=ray,
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        show(result)
        say_workers(result.workers)


def show(result: Attribution) -> None:
    say(result.summary)
    say(f"The whole pipeline scores {result.total:.4f} on {result.n:,} {'query' if result.n == 1 else 'queries'}.")
    say()
    header = (
        "operator",
        "label",
        "without it",
        "95% interval",
        "win/loss/tie",
        "p (adj.)",
        "Shapley",
        "ms",
        "cost/1,000",
    )
    columns = len(header) - (not any(operator.cost_per_1000 for operator in result.operators))
    table(header[:columns], [_row(operator)[:columns] for operator in result.operators], right=range(2, columns))
    slices = [
        (
            o.name,
            f"{s.key}={s.value}",
            f"{s.effect.n:,}",
            parts.delta(s.effect),
            parts.interval(s.effect),
            _p(s.p_adjusted),
        )
        for o in result.operators
        for s in o.slices
    ]
    if slices:
        say()
        table(("operator", "slice", "n", "without it", "95% interval", "p (adj.)"), slices, right=range(2, 6))
    parts.section("Why:", (f"{operator.name}: {operator.reason}" for operator in result.operators if operator.reason))
    parts.evidence(result.live, result.hints, result.assumes)


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _row(operator: Contribution) -> list[str]:
    effect, shapley = operator.effect, operator.shapley
    figures = [parts.delta(effect), parts.interval(effect), parts.record(effect), _p(operator.p_adjusted)]
    if operator.labels.get("not_replayable") == effect.n:
        figures = [""] * len(figures)
    share = "" if shapley is None else parts.span(shapley.low, shapley.high)
    if shapley is not None and shapley.error:
        share += f" ± {shapley.error:.4f}"
    return [
        operator.name,
        operator.label,
        *figures,
        share,
        f"{operator.milliseconds:,.2f}",
        f"{operator.cost_per_1000:,.2f}",
    ]
