"""Where each search client keeps its hits. No client is imported."""

RERANKED = ("results", "data")
"""Cohere, Voyage, Jina and Bedrock have the first, Pinecone the second."""
