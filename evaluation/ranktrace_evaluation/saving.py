"""Writing a file that the user named."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from ranktrace._errors import InputError


def save(path: str | os.PathLike[str], pieces: Iterable[str], *, parents: bool = False) -> None:
    target = Path(path).expanduser()
    try:
        if parents:
            target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(pieces)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file.") from None
