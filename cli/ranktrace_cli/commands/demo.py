"""`ranktrace demo`: find two flaws, and fix one, in a small search pipeline, with no data, model or network."""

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
        _show_findings(result)
        _show_loss(result)
        _show_fix(result)
        _show_next(result, args.db)
    for warning in dict.fromkeys([*result.before.warnings, *result.after.warnings]):
        warn(warning)
    if not result.traffic.n:
        warn("no unlabelled searches were stored: OTEL_SDK_DISABLED is set, or the collector refused them.")


def _show_findings(result: Tour) -> None:
    say(f"A two-hop search with two planted flaws, on a synthetic wiki of {result.pages:,} pages.")
    say()
    if not result.traffic.n:
        return say("1. Diagnose. There are no production searches to check.")
    say(f"1. Diagnose production searches, with no labels. {result.traffic.summary}")
    if faults := [each.summary for each in result.traffic.faults]:
        _paragraph(" ".join([*faults, "No labelled question is that long."]))


def _show_loss(result: Tour) -> None:
    before, loser, metric = result.before, result.loser, result.live.metric
    say()
    lost = f"{loser.lost} of the {before.relevant} relevant pages"
    say(f"2. Trace {before.n} labelled questions. {loser.name} drops {lost}, after a lane found them.")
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
    _paragraph(f'{result.example.query_id}: "{result.example.query}"')
    _paragraph(next(page.account for page in result.example.lost if page.operator == loser.name))


def _show_fix(result: Tour) -> None:
    metric, found = result.live.metric, result.suggestions
    limits, effect, best = result.offline.effects[0], result.live.effects[0], found.suggestions[0]
    say()
    say(f"3. Replay. What would {metric} be without {result.loser.name}?")
    say(f"{_INDENT}From the traces alone: at most {limits.high:.3f} ({', '.join(result.offline.labels)}).")
    say(f"{_INDENT}Running the code again: {effect.after:.3f} ({', '.join(result.live.labels)}).")
    say(f"{_INDENT}The new scores from that run are stored, so the next step can try its changes offline.")
    say()
    change = best.change.removeprefix("with ")
    say(f"4. Suggest. Of {found.tried} changes tried on {found.chosen_on} questions, the best is {change}.")
    gain = f"{_span(best.effect.delta_low, best.effect.delta_high)} {metric}"
    interval = _span(*best.effect.interval)
    say(f"{_INDENT}No rule says what {result.loser.name} does. It was inferred, and a live audit confirmed it.")
    say(f"{_INDENT}On the other {found.tested_on}: {gain} ({best.label}; 95% interval {interval}).")
    say()
    old, new = result.before.metrics[metric], result.after.metrics[metric]
    lost = next(operator.lost for operator in result.after.operators if operator.name == result.loser.name)
    say(f"5. Confirm. In a fresh run {best.change}, {metric} goes from {old:.3f} to {new:.3f},")
    say(f"{_INDENT}and {result.loser.name} drops {lost} relevant pages instead of {result.loser.lost}.")


def _show_next(result: Tour, db: str | None) -> None:
    run = result.before.name
    say()
    searches = result.traffic.n
    traffic = f", and {searches:,} unlabelled searches of {result.service}" if searches else ""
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
