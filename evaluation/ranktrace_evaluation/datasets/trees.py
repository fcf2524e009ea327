"""Files that hold one JSON or YAML value."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets.fields import Spelled, from_json, plain
from ranktrace_evaluation.datasets.files import MAX_SETTINGS, MIB, open_text, suffix
from ranktrace_evaluation.datasets.model import shown

TREE_SUFFIXES = (".json", ".yaml", ".yml")
LINE_SUFFIXES = (".jsonl", ".ndjson")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAX_JSON = 256 * MIB
_MAX_ALIASED_NODES = 1_000_000


class Located(dict[str, Any]):
    """A YAML mapping that knows its line."""

    line: int


class SeveralValues(Exception):
    """A `.json` file that holds JSON Lines."""


def read_settings(path: Path, limit: int = MAX_SETTINGS) -> Any:
    """The value of a config or a plan, in which numbers and truth values are plain ones."""
    try:
        return read_tree(path, limit, keep_spelling=False)
    except SeveralValues:
        raise InputError(f"{path} holds several JSON values. Give it one object.") from None


def read_tree(path: Path, limit: int = MAX_SETTINGS, *, keep_spelling: bool = True) -> Any:
    """The value of a file of at most `limit` bytes, or None if it is empty."""
    is_json = suffix(path) in (".json", *LINE_SUFFIXES)
    # Once parsed, JSON takes ten times the memory of its text, and YAML a hundred.
    limit = min(limit, _MAX_JSON if is_json else MAX_SETTINGS)
    with open_text(path, limit, longest_line=limit) as file:
        text = file.read()
        try:
            return _json(path, text) if is_json else _yaml(path, text, keep_spelling)
        except RecursionError:
            raise InputError(f"{path} is nested too deeply, or refers to itself. Flatten it.") from None


def _json(path: Path, text: str) -> Any:
    # Each takes some 70 bytes once parsed, and no record can be written in so few characters.
    if text.count("{") + text.count("[") > max(MIB, len(text) // 6):
        raise InputError(f"{path} is mostly brackets: over a million of them. Check that it is the right file.")
    try:
        return from_json(text) if text.strip() else None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            raise SeveralValues from None
        cause = f"this is not JSON ({error.msg} at column {error.colno})"
        raise InputError(f"{path}, line {error.lineno}: {cause}. Correct it.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def _yaml(path: Path, text: str, keep_spelling: bool) -> Any:
    """Built from the nodes, since a YAML loader reads the id `0010` as 8 and the query `no` as False."""
    import yaml

    budget = len(text) + _MAX_ALIASED_NODES

    def build(node: yaml.Node) -> Any:
        nonlocal budget
        # A long text costs no more to repeat here, but does wherever it is written out.
        budget -= 1 + (len(node.value) // 64 if isinstance(node, yaml.ScalarNode) else 0)
        if budget < 0:
            raise InputError(f"{path}: its aliases expand to more than {_MAX_ALIASED_NODES:,} values. Use fewer.")
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            scalar = node.value if node.style else _scalar(node.value)
            return scalar if keep_spelling else plain(scalar)
        found, merged = Located(), Located()
        found.line = node.start_mark.line + 1
        for key, item in node.value:
            name, value = key.value if isinstance(key, yaml.ScalarNode) else str(build(key)), build(item)
            if name in found:
                line = key.start_mark.line + 1
                raise InputError(f"{path}, line {line}: the key {shown(name)} occurs twice. Remove one.")
            if name == "<<":
                for base in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(base, dict):
                        raise InputError(f"{path}, line {key.start_mark.line + 1}: `<<` takes a mapping. Give it one.")
                    merged.update(base)
            else:
                found[name] = value
        found.update({name: value for name, value in merged.items() if name not in found})
        return found

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        # It looks like any space, and YAML's own complaint is often about another line.
        if unseen := re.search(r"(?m)(^ *-?|:)\N{NO-BREAK SPACE}", text):
            line = text.count("\n", 0, unseen.start()) + 1
            raise InputError(f"{path}, line {line}: this has a no-break space. Type a plain space there.") from None
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = str(getattr(error, "problem", error))
        remedy = "Quote any value with a colon" if "mapping values" in cause else "Correct it"
        raise InputError(f"{where}: this is not YAML ({cause}). {remedy}.") from None
    return None if root is None else build(root)


def _scalar(text: str) -> str | None:
    if text in ("", "~", "null"):
        return None
    # Python refuses to read a whole number of thousands of digits.
    if len(text) > 100 or (text.lower() not in ("true", "false") and not _JSON_NUMBER.fullmatch(text)):
        return text
    spelled = Spelled(text)
    spelled.meaning = json.loads(text.lower())
    return spelled
