"""What became of documents in searches, and which operator is responsible. Commands, MCP and the explorer show it.

One search: `graph` connects its lists, `outcomes` follows documents through them, and `cuts` measures by how much one
missed. `explain` puts it together.
Many searches: `documents` for one document, and `production` for a pipeline's live traffic, which is where a check
that needs no judgments belongs. A whole run is summed up in `reports`, which imports this package.
"""
