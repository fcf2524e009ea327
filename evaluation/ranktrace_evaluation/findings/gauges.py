"""The findings of recent traffic, as a collector's `/metrics` gives them."""

from __future__ import annotations

import time

from ranktrace_collector import Selection, Store
from ranktrace_collector.server import FindingLabels, FindingShares
from ranktrace_evaluation.findings.diagnose import findings_of


def recent_shares(store: Store, window_ms: int) -> FindingShares:
    """The window ends now, so that an alert ends once its searches are old. Accepted findings are left out."""
    found = findings_of(store, Selection(production=True, since_ms=time.time_ns() // 10**6 - window_ms))
    shares: dict[FindingLabels, float] = {}
    for each in found.findings:
        if not each.accepted:
            labels = FindingLabels(each.service, each.pipeline, each.check, each.operator or "", each.severity)
            # An operator can change twice in one way, and Prometheus takes one sample of a series.
            shares[labels] = max(each.share, shares.get(labels, 0.0))
    return FindingShares(found.n, found.sampled, shares)
