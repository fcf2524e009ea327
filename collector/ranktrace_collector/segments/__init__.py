"""The store as immutable Parquet segments, which any number of processes share with no lock."""

from ranktrace_collector.segments.compaction import Compacted
from ranktrace_collector.segments.store import SegmentStore

__all__ = ["Compacted", "SegmentStore"]
