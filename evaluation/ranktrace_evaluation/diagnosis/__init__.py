"""What became of documents in searches, and which operator is responsible. Commands, MCP and the explorer show it.

One search: `graph` connects its lists, `outcomes` follows documents through them, `cuts` measures by how much one
missed, and `sentences` words all that. `explain` puts it together.
Many searches: `documents` for one document, `run_summary` for a run, and `production` for a pipeline's live traffic,
which is where a check that needs no judgments belongs.
"""
