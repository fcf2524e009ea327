"""Virtual environments for the tools that ranktrace is measured against."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from ranktrace_evaluation.files import cache_folder


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of an environment that holds `requirements`, built once and kept in the user's cache."""
    folder = cache_folder("peers") / name
    python, stamp, wanted = folder / "bin" / "python", folder / "requirements.txt", "\n".join(requirements)
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {name} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(wanted)
    return python
