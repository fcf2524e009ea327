"""Long names and queries in little room, cut so that those which differ still do."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

_CUT = "\N{HORIZONTAL ELLIPSIS}"
_PIECE = re.compile(r"[A-Z]?[a-z]{1,8}|\d{1,8}|.", re.DOTALL)


def shortened(names: Iterable[str], most: int) -> dict[str, str]:
    """Each name in at most `most` characters. It loses its middle, unless that is where it differs from another."""
    short = {name: _ends(name, most) for name in names}
    for alike in _alike(short):
        short |= _differences(alike, most)
    for alike in _alike(short):
        for number, name in enumerate(alike, 1):
            short[name] = _ends(short[name], most - len(mark := f" #{number}")) + mark
    return short


def _ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    tail = (most - 1) // 2
    return text[: most - 1 - tail] + _CUT + text[len(text) - tail :]


def _alike(short: dict[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name, text in short.items():
        groups[text].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _differences(names: list[str], most: int) -> dict[str, str]:
    """Each from the first word that they do not all share, after as much of their start as leaves room for it."""
    columns = zip(*map(_PIECE.findall, names), strict=False)
    shared = "".join(pieces[0] for pieces in takewhile(lambda pieces: len(set(pieces)) == 1, columns))
    head = shared if len(shared) <= most // 3 else shared[: most // 3 - 1] + _CUT
    room = most - len(head)
    rests = {name: name[len(shared) :] for name in names}
    return {name: head + (rest if len(rest) <= room else rest[: room - 1] + _CUT) for name, rest in rests.items()}
