"""The collector's HTTP and gRPC server."""

from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access, Refusal, refuse, status_of

__all__ = ["Access", "Refusal", "refuse", "serving", "status_of"]
