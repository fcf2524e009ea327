"""Virtual environments for what ranktrace is measured against: other tools, and its own first release."""

from __future__ import annotations

import shutil
import subprocess
import sys
import venv
from pathlib import Path

from ranktrace_evaluation.files import cache_folder

RELEASE = "9883b8f"
"""The baseline where there is no peer."""
_PACKAGES = ("sdk", "collector", "evaluation", "replay", "integrations", "experiments", "dashboard", "cli")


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


def release_folder() -> Path:
    """The files of RELEASE, from this clone's history. Its own `benchmarks` can be imported from there."""
    folder = cache_folder("peers") / f"ranktrace-{RELEASE}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        archive = folder.with_suffix(".zip")
        subprocess.run(["git", "archive", "--output", archive, RELEASE], cwd=Path(__file__).parent.parent, check=True)
        shutil.unpack_archive(archive, draft := folder.with_suffix(".draft"))
        draft.rename(folder)
        archive.unlink()
    return folder


def release_python() -> Path:
    """An interpreter whose ranktrace is RELEASE, and whose other libraries are this one's."""
    folder = release_folder()
    if not (python := folder / ".venv" / "bin" / "python").exists():
        venv.create(folder / ".venv", symlinks=True)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    [site] = folder.glob(".venv/lib/*/site-packages")
    if not (site / "leather").exists():  # The one that only the release needs.
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, "leather"], check=True)
    (site / "release.pth").write_text("\n".join([*(str(folder / name) for name in _PACKAGES), *libraries]))
    return python
