"""The store as immutable Parquet segments, which any number of processes share with no lock."""
