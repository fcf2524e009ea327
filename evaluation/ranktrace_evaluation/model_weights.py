"""Which weights a model's name stands for now, since a cache of its results must not outlive them."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from ranktrace_evaluation.digests import digest


def folder_hash(folder: Path) -> str:
    hashes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            hashes[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(hashes)


def hub_commit(name: str, revision: str | None = None) -> str | None:
    """As the Hugging Face hub has it, or offline its local cache. None if neither does."""
    with contextlib.suppress(ImportError):
        from huggingface_hub import hf_hub_download

        for file in ("config.json", "modules.json", "adapter_config.json"):
            with contextlib.suppress(Exception):  # Its errors have no common class. Loading reports them.
                return Path(hf_hub_download(name, file, revision=revision)).parent.name
    return None
