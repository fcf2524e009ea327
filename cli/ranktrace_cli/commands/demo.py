"""`ranktrace demo`: find and fix a flaw in a small search pipeline, with no data, model or network."""

from __future__ import annotations

import textwrap

from ranktrace_cli.arguments import DemoArgs
from ranktrace_cli.output import command, emit, say, table, warn, working
from ranktrace_collector import is_collector
from ranktrace_experiments.demo.tour import Tour, tour

_WIDTH = 100
_INDENT = "   "


def demo(args: DemoArgs) -> None:
    with working("searching") as progress:
        result = tour(args.db, progress)
    if args.json:
        emit(result)
    else:
        _show_loss(result)
        _show_fix(result)
        _show_next(result, args.db)
    for warning in dict.fromkeys([*result.before.warnings, *result.after.warnings]):
        warn(warning)
    if not result.searches:
        warn("no unlabelled searches were stored: OTEL_SDK_DISABLED is set, or the collector refused them.")


def _show_loss(result: Tour) -> None:
    before, loser, metric = result.before, result.loser, result.live.metric
    corpus = f"a synthetic wiki of {result.pages:,} pages"
    say(f"A two-hop search with one planted flaw, on {corpus} and {before.n} labelled questions.")
    say()
    say(f"1. Trace. {loser.name} drops {loser.lost} of the {before.relevant} relevant pages, after a lane found them.")
    say()
    rows = [
        (
            _INDENT + operator.name,
            operator.kind,
            f"{operator.candidates:.0f}",
            f"{operator.recall:.0%}",
            f"{operator.metrics[metric]:.3f}",
            str(operator.lost or ""),
        )
        for operator in before.operators
        if operator.metrics
    ]
    table((_INDENT + "operator", "kind", "returns", "recall", metric, "lost"), rows, right=range(2, 6))
    say()
    _paragraph(f'{result.example.query_id}: "{result.example.query}"')
    _paragraph(next(page.account for page in result.example.lost if page.operator == loser.name))


def _show_fix(result: Tour) -> None:
    metric, found = result.live.metric, result.suggestions
    limits, effect, best = result.offline.effects[0], result.live.effects[0], found.suggestions[0]
    say()
    say(f"2. Replay. What would {metric} be without {result.loser.name}?")
    say(f"{_INDENT}From the traces alone: at most {limits.high:.3f} ({', '.join(result.offline.labels)}).")
    say(f"{_INDENT}Running the code again: {effect.after:.3f} ({', '.join(result.live.labels)}).")
    say(f"{_INDENT}The scores learned on the way are kept, so the next step tries its changes offline.")
    say()
    change = best.change.removeprefix("with ")
    say(f"3. Suggest. Of {found.tried} changes tried on {found.chosen_on} questions, the best is {change}.")
    gain = f"{_span(best.effect.delta_low, best.effect.delta_high)} {metric}"
    interval = _span(*best.effect.interval)
    say(f"{_INDENT}No rule says what {result.loser.name} does. It was inferred, and an audit bore that out.")
    say(f"{_INDENT}On the other {found.tested_on}: {gain} ({best.label}; 95% interval {interval}).")
    say()
    old, new = result.before.metrics[metric], result.after.metrics[metric]
    lost = next(operator.lost for operator in result.after.operators if operator.name == result.loser.name)
    say(f"4. Confirm. In a fresh run {best.change}, {metric} goes from {old:.3f} to {new:.3f},")
    say(f"{_INDENT}and {result.loser.name} drops {lost} relevant pages instead of {result.loser.lost}.")


def _show_next(result: Tour, db: str | None) -> None:
    run = result.before.name
    say()
    traffic = f", and {result.searches:,} unlabelled searches of {result.service}" if result.searches else ""
    say(f"Stored: the runs {run} and {result.after.name}{traffic}. Try next:")
    commands = [
        (["explain", run, "--query", str(result.example.query_id)], "that search, operator by operator"),
        (["replay", run, "--without", "titles", "--live"], "what one lane is worth"),
        (["serve"], "explore it all in a browser"),
    ]
    if is_collector(db):
        commands.pop()
    lines = [(command(*words, db=db), purpose) for words, purpose in commands]
    width = max(len(line) for line, _ in lines)
    for line, purpose in lines:
        say(f"{_INDENT}{line:<{width}}  # {purpose}")


def _span(low: float, high: float) -> str:
    """To three places, as a first look needs no more."""
    return " to ".join(dict.fromkeys(f"{limit:+.3f}" for limit in (low, high)))


def _paragraph(text: str) -> None:
    say(textwrap.fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False))
