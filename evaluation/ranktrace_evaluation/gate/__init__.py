"""The release gate: whether a candidate run may replace a baseline, and why quality moved."""
