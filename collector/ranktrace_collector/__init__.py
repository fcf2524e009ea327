"""OTLP receivers and the store. Private: reach it through the command line or the HTTP API."""

from ranktrace_collector.connection import open_store

__all__ = ["open_store"]
