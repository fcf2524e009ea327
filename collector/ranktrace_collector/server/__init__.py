"""The collector's HTTP and gRPC server."""

from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access, Refusal, refuse, status_of
from ranktrace_collector.server.findings import FindingLabels, FindingShares

__all__ = ["Access", "FindingLabels", "FindingShares", "Refusal", "refuse", "serving", "status_of"]
