"""Recording a search as it runs, in the caller's thread."""
