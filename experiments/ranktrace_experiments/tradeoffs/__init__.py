"""What a sweep shows: what each stage adds, the frontier of quality, latency and cost, and which pipeline to choose."""

from ranktrace_experiments.tradeoffs.decision import weigh
from ranktrace_experiments.tradeoffs.results import Tradeoffs

__all__ = ["Tradeoffs", "weigh"]
