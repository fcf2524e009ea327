"""Getting traces to a collector or a spool, off the caller's thread."""
