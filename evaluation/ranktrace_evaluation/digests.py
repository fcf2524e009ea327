"""Naming a value by its contents."""

import hashlib
import json


def digest(value: object) -> str:
    """Of any JSON value, whatever the order of its keys. Anything else counts as its text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
