"""Counterfactuals, attribution and suggestions."""

from ranktrace_replay.attribution import attribute
from ranktrace_replay.counterfactual import replay
from ranktrace_replay.live.engine import Code
from ranktrace_replay.probing import LiveExplanation, explain_live
from ranktrace_replay.results import Attribution, Replay, Suggestions
from ranktrace_replay.source import Traffic
from ranktrace_replay.suggestion import suggest

__all__ = [
    "Attribution",
    "Code",
    "LiveExplanation",
    "Replay",
    "Suggestions",
    "Traffic",
    "attribute",
    "explain_live",
    "replay",
    "suggest",
]
