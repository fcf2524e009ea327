"""A random program really run with a change. It is its own `rt`, and uses nothing of ranktrace."""

import asyncio
import contextlib
import copy
import functools
import inspect
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from tests.replay import behaviours
from tests.replay.behaviours import ids, unique
from tests.replay.programs import IMPORT, METHODS


@dataclass
class Truth:
    ranking: list | None = None
    """None if the search raised."""
    given: dict = field(default_factory=dict)
    """By operator whose rule is false: all that its calls were given."""
    belied: set = field(default_factory=set)
    """Those of them with a call that plainly contradicts the rule."""


class _Rules:
    def __getattr__(self, name):
        return lambda *args, **kwargs: None


class Oracle:
    rules = _Rules()
    arg = pipeline = staticmethod(lambda value: value)

    def __init__(self, program):
        self._operators = program.operators
        self.ops = SimpleNamespace(keep=self._keep, rescore=self._rescore, top_k=self._top_k)
        self._code, self._cached = compile(program.source.replace(IMPORT, "\n"), "program", "exec"), program.cached
        self._start()

    def _start(self):
        self._module = {"rt": self}
        exec(self._code, self._module)
        self._configs = {name: value for name, value in self._module.items() if isinstance(value, behaviours.Config)}

    def run(self, query, without=(), settings=None):
        self._without, self._settings, self._counts, self._truth = set(without), settings or {}, Counter(), Truth()
        if self._cached:
            # A changed program starts with empty caches.
            self._start()
        self._module.update(self._configs)
        for target, value in self._settings.items():
            name, _, parameter = target.partition(".")
            # What no argument carries is changed as its author would: by editing the constant.
            if parameter in ("ties", "combine") or self._operators[name.partition("#")[0]].form == "block":
                self._module[name.upper()] = replace(self._module[name.upper()], **{parameter: value})
        with contextlib.suppress(IndexError):
            result = self._module["search"](query)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            if not isinstance(result, str):
                self._truth.ranking = ids(result["results"] if isinstance(result, dict) else result)
        return self._truth

    def _enter(self, name, query, lanes, numbers):
        """What stands in for this call if it is removed, else None; and its new arguments."""
        op = self._operators[name]
        self._counts[name] += 1
        names = {name, f"{name}#{self._counts[name]}"}
        if names & self._without:
            if op.kind == "retrieve" or op.does == "neighbours":
                return [], {}
            return query if op.kind == "rewrite" else unique(hit for hits in lanes for hit in hits), {}
        if method := self._settings.get(f"{name}.rule"):
            return METHODS[method](lanes, numbers["k"]), {}
        changed = {n: self._settings[f"{c}.{n}"] for n in numbers for c in names if f"{c}.{n}" in self._settings}
        if op.lies:
            self._truth.given.setdefault(name, []).append(repr((query, lanes, numbers | changed)))
            if _belies(op, self._module[name.upper()], query, lanes, numbers | changed):
                self._truth.belied.add(name)
        return None, changed

    def _answer(self, query, hits):
        self._truth.ranking = ids(hits)
        return "an answer"

    def operator(self, kind, name=None, rule=None):
        def decorate(function):
            signature, own = inspect.signature(function), name or function.__name__

            @functools.wraps(function)
            def call(*args, **kwargs):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                given = bound.arguments
                lanes = list(given.get("lanes", [value for key, value in given.items() if key.startswith("hits")]))
                numbers = {key: given[key] for key in self._operators[own].numbers}
                instead, changed = self._enter(own, given.get("query"), lanes, numbers)
                return function(*args, **kwargs | changed) if instead is None else instead

            async def awaited(*args, **kwargs):
                result = call(*args, **kwargs)
                return await result if inspect.iscoroutine(result) else result

            return self._answer if kind == "generate" else awaited if inspect.iscoroutinefunction(function) else call

        return decorate

    @contextlib.contextmanager
    def step(self, kind, name, inputs, query, arguments, rule=None):
        instead, _ = self._enter(name, query, inputs, arguments)
        if instead is not None:
            # The body still runs, and must leave no mark.
            self._module[name.upper()] = replace(self._module[name.upper()], in_place=False)
        yield SimpleNamespace(output=lambda hits: hits if instead is None else instead)

    def _keep(self, predicate, name):
        return self.operator("filter", name)(lambda hits, *more: [hit for hit in hits if predicate(hit, *more)])

    def _top_k(self, k, name):
        return self.operator("select", name)(lambda hits, k=k: hits[:k])

    def _rescore(self, scorer, k, ascending, name):
        def rerank(query, hits, k=k):
            scored = [{**hit, "score": score} for hit, score in zip(hits, scorer(query, hits), strict=True)]
            return sorted(scored, key=lambda hit: hit["score"], reverse=not ascending)[:k]

        return self.operator("rerank", name)(rerank)


def _belies(op, config, query, lanes, numbers):
    def output(config):
        copied, function = copy.deepcopy(lanes), getattr(behaviours, op.does)
        values = {"op": config, "query": query, "lanes": copied, "hits": copied[0], **numbers}
        return ids(function(*map(values.get, inspect.signature(function).parameters)))

    if op.kind == "fuse":
        return output(config) != output(replace(config, **op.claimed))
    if op.rule.startswith("TopK"):
        return output(config) != ids(lanes[0][: numbers["k"]])
    if op.rule.startswith("Predicate"):
        return (kept := output(config)) != [key for key in ids(lanes[0]) if key in kept]
    return False
