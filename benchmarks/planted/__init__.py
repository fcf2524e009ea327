"""The pipelines of the `findings` benchmark. They are written from bug reports, with no knowledge of the checks."""
