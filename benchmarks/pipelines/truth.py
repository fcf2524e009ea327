"""A pipeline really run with a change. This is its `rt`, and uses nothing of ranktrace."""

import asyncio
import functools
import inspect
import json
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

from benchmarks.pipelines.library import QUERIES
from benchmarks.pipelines.what_ifs import ENCLOSING, REMOVED


def parse(what_if):
    """The operators to remove, and the settings."""
    if what_if.startswith("-"):
        return [what_if[1:]], {}
    target, value = what_if.split("=")
    return [], {target: json.loads(value)}


def ids(found):
    if hasattr(found, "columns"):
        return list(found["docno"])
    if isinstance(found, tuple):
        return list(found[1])
    for name in ("results", "hits", "sources", "source_documents", "documents"):
        if name in (fields := found if isinstance(found, dict) else getattr(found, "__dict__", {})):
            return ids(fields[name])
    return [_id(hit) for hit in found]


def _id(hit):
    if isinstance(hit, str):
        return str(hit)
    if isinstance(hit, tuple):
        return _id(hit[0])
    fields = hit if isinstance(hit, dict) else vars(hit)
    return _id(
        next(fields[name] for name in ("id", "_id", "chunk_id", "node_id", "node", "metadata") if name in fields)
    )


class Truth:
    """By query id: the final `rankings`, and the (lane, id) pairs `retrieved`."""

    pipeline = staticmethod(lambda function: function)

    def __init__(self, pipeline, without=(), settings=None):
        self._pipeline, self._without, self._settings = pipeline, set(without), settings or {}
        self._unused = {*without, *self._settings}
        self.rankings, self.retrieved = {}, {}
        search = self._load()
        for query in QUERIES:
            self._calls, self._retrieved = Counter(), self.retrieved.setdefault(query["id"], set())
            found = search(query["text"])
            self.rankings[query["id"]] = ids(asyncio.run(found) if inspect.iscoroutine(found) else found)
        if self._unused:
            raise ValueError(f"{pipeline} never came to {min(self._unused)}")

    def _load(self):
        source = Path(__file__).with_name(f"{self._pipeline}.py").read_text()
        module = sys.modules["untraced"] = ModuleType("untraced")
        module.rt = self
        try:
            exec(source.replace("import ranktrace as rt\n", ""), vars(module))
        finally:
            del sys.modules["untraced"]
        return module.search

    def operator(self, kind, name=None):
        def decorate(function):
            own = name or function.__name__

            def note(found):
                if kind == "retrieve" and (self._pipeline, own) not in ENCLOSING:
                    self._retrieved.update((own, key) for key in ids(found))
                return found

            @functools.wraps(function)
            def call(*args, **kwargs):
                return note(self._call(own, kind, function, args, kwargs))

            @functools.wraps(function)
            async def awaited(*args, **kwargs):
                found = self._call(own, kind, function, args, kwargs)
                return note(await found if inspect.iscoroutine(found) else found)

            return awaited if inspect.iscoroutinefunction(function) else call

        return decorate

    def _call(self, name, kind, function, args, kwargs):
        self._calls[name] += 1
        if removed := self._without & {name, f"{name}#{self._calls[name]}"}:
            self._unused -= removed
            if instead := REMOVED.get((self._pipeline, name)):
                return instead(*args, **kwargs)
            if kind == "retrieve":
                return []
            [given] = [value for value in args if hasattr(value, "__len__") and not isinstance(value, str)]
            return given
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        for parameter in bound.arguments:
            if (target := f"{name}.{parameter}") in self._settings:
                self._unused.discard(target)
                bound.arguments[parameter] = self._settings[target]
        return function(*bound.args, **bound.kwargs)
