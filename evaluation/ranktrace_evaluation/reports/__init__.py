"""A run's figures, as tables, text and files."""
