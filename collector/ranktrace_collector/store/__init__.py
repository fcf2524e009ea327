"""The store's interface and tables, and what its file, remote and segment forms share."""
