"""How a live replay, in a later process, gets a sweep's pipeline back.

Each pipeline is an attribute of this module, named by a digest of its recipe, so `evaluate` notes it like any callable.
Recipes are kept in the user's own state folder: a store never decides what is imported.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace_evaluation.calling.portable import Portable
from ranktrace_evaluation.datasets.folders import corpus_source
from ranktrace_evaluation.digests import digest
from ranktrace_evaluation.saving import save_bytes
from ranktrace_evaluation.user_cache import state_folder
from ranktrace_experiments.stages.cache import Cache, default_folder
from ranktrace_experiments.stages.context import Context, Corpus
from ranktrace_experiments.sweeping.config import stage_from
from ranktrace_experiments.sweeping.packing import holds_objects, pack
from ranktrace_experiments.sweeping.pipelines import Node, Pipeline, build, chain_of, nested, nodes

Search = Callable[[str], Any]
_running: dict[str, Search] = {}


@contextlib.contextmanager
def target(pipeline: Pipeline, context: Context, corpus: Path | None, *, cached: bool) -> Iterator[str | Search]:
    """What to give `evaluate`: a name that outlasts this process, unless the pipeline holds Python objects."""
    search = build(pipeline, context)
    if holds_objects(pipeline) or (context.corpus.given and corpus is None):
        yield search
        return
    recipe = {
        "version": 1,
        "label": pipeline.label,
        "chain": nested(pipeline.chain, lambda node: {"name": node.name, "stage": _written(node)}),
        "corpus": corpus and str(corpus),
        "folder": str(context.folder),
        "cached": cached,
    }
    name = f"pipeline_{digest(recipe)[:24]}"
    # Where the home folder is read-only the sweep still runs, and `evaluate` warns about live replays.
    with contextlib.suppress(OSError):
        save_bytes(_path(name), json.dumps(recipe).encode())
    _running[name] = search
    try:
        yield f"{__name__}:{name}"
    finally:
        del _running[name]


def __getattr__(name: str) -> Search:
    if name in _running:
        return _running[name]
    if (found := _read(name)) is None:
        raise AttributeError(name)
    pipeline, corpus, folder, cached = found
    # A live replay is of the real code, so only indexes come from the cache.
    context = Context(corpus, Cache(default_folder() if cached else None, results=False), folder)
    for _, node in nodes(pipeline.chain):
        node.stage.check(context)
    return build(pipeline, context)


def packed(name: str) -> Portable:
    """The attribute of this name, for a live replay on Ray."""
    if (found := _read(name)) is None:
        raise InputError("this run's pipeline is no longer on record here. Run its sweep again, or give --callable.")
    pipeline, corpus, folder, cached = found
    return pack([pipeline], corpus, folder, indexes=cached, results=False)


def _read(name: str) -> tuple[Pipeline, Corpus, Path, bool] | None:
    if not re.fullmatch("pipeline_[0-9a-f]{24}", name) or not _path(name).is_file():
        return None
    recipe = json.loads(_path(name).read_bytes())
    chain = chain_of(recipe["chain"], lambda node: Node(node["name"], stage_from(node["stage"], node["name"])))
    corpus = Corpus.of(recipe["corpus"] and corpus_source(recipe["corpus"]))
    return Pipeline(recipe["label"], chain), corpus, Path(recipe["folder"]), recipe["cached"]


def _written(node: Node) -> dict[str, Any]:
    return node.stage.model_dump(mode="json", by_alias=True)


def _path(name: str) -> Path:
    return state_folder() / "pipelines" / f"{name}.json"
