"""Fetching `beir/NAME` and `hf://OWNER/NAME` into a cached folder in BEIR's layout."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import httpx

from ranktrace.internal import InputError
from ranktrace_evaluation.files import cache_folder

_BEIR_URL = "https://public.ukp.informatik.tu-darmstadt.de/thakur/BEIR/datasets"
_HUB_URL = "https://huggingface.co"
_NAME = r"[A-Za-z0-9][\w.-]*"
_BEIR_MEMBER = re.compile(rf"(?:{_NAME}/)?(corpus\.jsonl|queries\.jsonl|qrels\.tsv|qrels/{_NAME}\.tsv)")


def download(name: str) -> Path:
    """The dataset's folder. It appears in the cache only when it is whole."""
    beir = re.fullmatch(rf"beir/({_NAME})", name)
    # A path that has been through pathlib has lost one of its two slashes.
    hub = re.fullmatch(rf"hf:/{{0,2}}(?:datasets/)?({_NAME}/{_NAME})", name)
    cache = cache_folder("datasets")
    if beir:
        folder = cache / "beir" / beir[1]
    elif hub:
        folder = cache / "hf" / hub[1]
    else:
        raise InputError(f"{name} does not exist. Give a folder or a file, beir/NAME, or hf://OWNER/NAME.")
    if not folder.is_dir():
        print(f"Downloading {name} to {folder}", file=sys.stderr)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
                staged = Path(scratch) / "dataset"
                staged.mkdir()
                if beir:
                    _from_beir(beir[1], staged)
                elif hub:
                    _from_hub(hub[1], staged)
                if not folder.is_dir():
                    staged.rename(folder)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise InputError(f"{name} could not be downloaded: {_cause(error)}.") from None
    return folder


def _cause(error: Exception) -> str:
    if not isinstance(error, httpx.HTTPStatusError):
        return f"{error or type(error).__name__}. Try again, or fetch it yourself and name its folder"
    remedy = {401: "Check the name, and set HF_TOKEN if it is private", 404: "Check the name"}
    status = error.response.status_code
    return f"{error.request.url.copy_with(query=None)} answered {status}. {remedy.get(status, 'Try again later')}"


def _fetch(url: str, target: Path, headers: dict[str, str] | None = None) -> Path:
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        response.raise_for_status()
        with target.open("wb") as file:
            file.writelines(response.iter_bytes())
    return target


def _from_beir(name: str, staged: Path) -> None:
    url = f"{os.environ.get('RANKTRACE_BEIR_URL', _BEIR_URL).rstrip('/')}/{name}.zip"
    try:
        with zipfile.ZipFile(_fetch(url, staged.parent / "archive.zip")) as archive:
            # Only the dataset's own files are taken, so no name in the archive can lead out of the folder.
            for member in filter(None, map(_BEIR_MEMBER.fullmatch, archive.namelist())):
                (staged / member[1]).parent.mkdir(exist_ok=True)
                with archive.open(member[0]) as packed, (staged / member[1]).open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{url} is not a whole zip archive ({error}). Try again later.") from None
    if not (staged / "queries.jsonl").is_file():
        raise InputError(f"{url} holds no single BEIR dataset. Unpack it yourself, and name the folder you want.")


def _from_hub(repository: str, staged: Path) -> None:
    """The hub lists every dataset as Parquet files, by subset and split."""
    subsets = _listing(repository)
    if "queries" not in subsets:
        if len(subsets) != 1:
            raise InputError(
                f"hf://{repository} has the subsets {', '.join(subsets) or '(none)'}, and none is named queries. "
                "Export the one you want, and name its file."
            )
        for split, urls in next(iter(subsets.values())).items():
            _join(urls, staged / "queries" / f"{split}.parquet")
        return
    for part in ("queries", "corpus"):
        splits = subsets.get(part, {})
        for split, urls in splits.items():
            _join(urls, staged / (f"{part}.parquet" if len(splits) == 1 else f"{part}/{split}.parquet"))
    qrels = subsets.get("qrels") or subsets.get("default")
    if qrels is None:
        # BEIR's own copies keep their judgments in a second repository. Without one, they may be inline.
        try:
            qrels = _listing(f"{repository}-qrels").get("default")
        except httpx.HTTPStatusError as error:
            if error.response.status_code not in (401, 404):
                raise
    for split, urls in (qrels or {}).items():
        _join(urls, staged / "qrels" / f"{split}.parquet")


def _hub() -> str:
    return os.environ.get("HF_ENDPOINT", _HUB_URL).rstrip("/")


def _credentials(url: str) -> dict[str, str]:
    token = os.environ.get("HF_TOKEN")
    return {"Authorization": f"Bearer {token}"} if token and url.startswith(f"{_hub()}/") else {}


def _listing(repository: str) -> dict[str, dict[str, list[str]]]:
    url = f"{_hub()}/api/datasets/{repository}/parquet"
    response = httpx.get(url, headers=_credentials(url), follow_redirects=True, timeout=60).raise_for_status()
    try:
        return {
            subset: {split: [str(url) for url in urls] for split, urls in splits.items() if re.fullmatch(_NAME, split)}
            for subset, splits in response.json().items()
        }
    except (ValueError, AttributeError, TypeError):
        raise InputError(f"{url} did not answer with a list of Parquet files. Check HF_ENDPOINT.") from None


def _join(urls: list[str], target: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    target.parent.mkdir(exist_ok=True)
    shard = target.with_suffix(".shard")
    writer: Any = None
    with contextlib.ExitStack() as stack:
        for url in urls:
            try:
                with pq.ParquetFile(_fetch(url, shard, _credentials(url))) as part:
                    writer = writer or stack.enter_context(pq.ParquetWriter(target, part.schema_arrow))
                    for batch in part.iter_batches(batch_size=8192):
                        writer.write_batch(batch)
            except (pa.ArrowException, ValueError) as error:
                raise InputError(f"{url} is not a whole Parquet file ({error}). Try again later.") from None
            shard.unlink()
