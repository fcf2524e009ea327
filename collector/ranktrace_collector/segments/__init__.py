"""The store as immutable Parquet segments, which any number of processes share with no lock.

It holds the union of its segments' rows, each key once, less what its log removes. So a row written twice does no harm,
and every change is made of new objects that are safe in the order they are written. docs/formats.md has the layout.
"""
