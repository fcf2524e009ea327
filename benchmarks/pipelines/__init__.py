"""Pipelines in the styles of public RAG and search code, with decorators and no rules. Each module defines `search`.

They measure what replay can infer, so none is ever adapted to it.
"""
