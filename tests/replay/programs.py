"""Random retrieval programs, as source text that defines `search`."""

import inspect
import itertools
import random
from dataclasses import dataclass, field
from textwrap import indent

from tests.replay import behaviours, glue

IMPORT = "import ranktrace as rt\n"
_HEAD = f"""import asyncio, copy, functools, itertools, logging, types
from concurrent.futures import ThreadPoolExecutor

{IMPORT}from tests.replay import behaviours as do

log = logging.getLogger("program")
STATE = types.SimpleNamespace()
CACHE = {{}}"""
_K, _LEVEL = "rt.arg('k')", "rt.arg('level')"
_NUMBERS = {"k": range(9), "level": [0.01, 0.4, 5], "tokens": [8, 15, 30, 60], "most": [1, 2, 3]}
_NUMBERS["alpha"] = [0, 0.25, 0.9, 1]
_CHANGES = 6
_GLUED = list(itertools.product(dict.fromkeys(glue.NOT_PLAIN + glue.PLAIN), ["lane", "fusion", "reranker"]))
EVERY_GLUE = 2 * len(_GLUED)
"""So many programs have each piece of glue in each place."""
METHODS = {
    "rrf2": lambda lanes, k: behaviours.rrf(behaviours.Config(0, 0), lanes, k, 2),
    "sum": lambda lanes, k: behaviours.weighted(behaviours.Config(0, 0), lanes, k),
    "minmax": lambda lanes, k: behaviours.weighted(behaviours.Config(0, 0, normalize="minmax"), lanes, k),
}
"""What a fusion does once its `rule` is set."""


@dataclass
class Operator:
    name: str
    kind: str
    does: str
    """What the code really does: a function of `behaviours`, or `nest`."""
    rule: str | None
    numbers: dict
    """Its numeric parameters, with their defaults."""
    config: dict
    lies: bool = False
    """Its author declared a rule that is not what the code does."""
    claimed: dict = field(default_factory=dict)
    """For a fusion that lies: the config that would make its rule true."""
    form: str = "function"
    """Or `block`, `ready` (from rt.ops), or `generator`, which the program reads to its end."""
    awaited: bool = False
    parameters: list = field(default_factory=list)
    calls: int = 0
    """How many places call it."""


@dataclass
class Program:
    source: str
    operators: dict
    plain: bool
    cached: bool
    """It keeps results from one search to the next."""
    queries: list
    changes: list
    """Each is the operators to remove and the settings, as `replay` takes them."""


class _Author:
    def __init__(self, rng):
        self.rng, self.operators, self.names = rng, [], 0
        self.mess = rng.choice([0, 0, 0, 0.1, 0.2, 0.35])
        self.declares = rng.choice([1, 1, 0, 0, 0.6])
        self.grain = rng.choice([2, 4, 1000, 1000, 1000])
        self.in_place = rng.choice([0, 0, 0.6])
        self.style = rng.choice(["sync", "sync", "sync", "async", "pool"])
        self.owner = rng.choice(["", "", "self."])
        self.state = rng.choice(["STATE", "context", self.owner[:-1] or "STATE"])
        self.remembers = self.odd()
        """Operators tell each other, through the state, what they have found."""
        self.caches = rng.choice(["search", "helper", "operators"]) if self.odd(0.7) else None
        self.globals, self.functions, self.attributes = [], [], []
        self.top_n, self.passes_limits = rng.randint(2, 9), True

    def odd(self, times=1):
        return self.rng.random() < self.mess * times

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    # Operators.

    def operator(self, kind, does, rule, config=None, *, lies=False, **numbers):
        declared = rule is not None and self.rng.random() < self.declares
        config = {"salt": self.rng.getrandbits(20), "grain": self.grain, **(config or {})}
        made = Operator(self.fresh(does), kind, does, rule if declared else None, numbers, config, lies and declared)
        self.operators.append(made)
        return made

    def lane(self):
        rng, lies = self.rng, self.rng.random() < 0.04
        config = {"empty": rng.choice([0, 0, 0, 0.3, 1 if self.odd() else 0]), "repeats": rng.random() < 0.2}
        config["approximate"] = lies
        return self.define(self.operator("retrieve", "lane", "Prefix()", config, lies=lies, k=rng.randint(1, 7)))

    def fusion(self, lanes):
        rng, k = self.rng, self.rng.choice([None, 2, 3, 4, 6])
        does = rng.choice(["rrf", "rrf", "rrf", "weighted", "weighted", "union"])
        if does == "union":
            return self.define(self.operator("fuse", does, f"Dedupe({_K})", k=k), lanes)
        if does == "weighted" and lanes == 2 and rng.random() < 0.4:
            config = {"normalize": rng.choice([None, "minmax", "max"])}
            return self.define(self.operator("fuse", "blend", None, config, k=k, alpha=rng.choice([0.3, 0.5])), lanes)
        weights = rng.choice([None, None, [rng.choice([0, 0.5, 1, 2]) for _ in range(lanes)]])
        config = {"weights": weights, "ties": rng.choice(["first_seen", "first_seen", "id", "id_descending"])}
        claimed = dict(config)
        if rng.random() < 0.08:
            claimed |= rng.choice([{"weights": [1, *[0.9] * (lanes - 1)]}, {"ties": "id"}, {"weights": None}])
        lies = claimed != config
        if does == "rrf":
            shared, rule, numbers = {"first_rank": rng.choice([0, 1])}, f"RRF(constant={_LEVEL}, ", {"level": 60}
            numbers["level"] = rng.choice([1, 60])
        else:
            shared, rule, numbers = {"normalize": rng.choice([None, "minmax", "max"])}, "Weighted(", {}
            shared["combine"] = rng.choice(["sum", "sum", "max"])
        config |= shared | {"keeps_scores": rng.random() < 0.1}
        rule += f"limit={_K}, {_keywords(claimed | shared)})"
        made = self.operator("fuse", does, rule, config, lies=lies, k=k, **numbers)
        made.claimed = claimed
        return self.define(made, lanes)

    def stage(self):
        rng = self.rng
        config = {"mode": rng.choice(["multiply", "add"]), "size": rng.randint(2, 6)}
        ascending, lies = rng.random() < 0.2, rng.random() < 0.12
        honest = [
            *[("filter", "predicate", "Predicate()")] * 3,
            *[("rerank", "pointwise", f"Pointwise({_K}, ascending={ascending})")] * 5,
            *[("select", "top", f"TopK({_K})")] * 2,
            *[("filter", "threshold", f"Threshold({_LEVEL})")] * 2,
            ("rerank", "boost", f"Boost(mode={config['mode']!r}, limit={_K})"),
            ("filter", "dedupe", f"Dedupe({_K})"),
            ("select", "budget", None),
            ("filter", "per_parent", None),
            ("select", "mmr", None),
            ("rerank", "batch_fitted", None),
            rng.choice([("expand", "neighbours", None), ("expand", "with_neighbours", None)]),
        ]
        false = [
            *[("filter", does, "Predicate()") for does in ("capped", "threshold", "above_mean", "budget")],
            *[("rerank", does, f"Pointwise({_K})") for does in ("listwise", "boost", "batch_scaled", "batch_fitted")],
            ("select", "dedupe", f"TopK({_K})"),
        ]
        kind, does, rule = rng.choice(false if lies else honest)
        if lies and rng.random() < 0.3:
            rule = None
        if does == "pointwise":
            config["ascending"] = ascending
        numbers = {
            "k": rng.randint(1, 6) if does == "top" else rng.choice([None, None, 2, 3, 5]),
            "level": rng.choice([0.001, 0.02, 0.25, 0.5]),
            "tokens": rng.choice([12, 25, 45]),
            "most": rng.randint(1, 2),
        }
        numbers = {name: value for name, value in numbers.items() if name in _needs(does)}
        return self.define(self.operator(kind, does, rule, config, lies=lies, **numbers))

    def ready(self, op):
        """The operator as `rt.ops` makes it, if it can."""
        config, k, level = op.name.upper(), op.numbers.get("k"), op.numbers.get("level")
        made = {
            "pointwise": (
                f"rescore(lambda query, hits: do.model_scores({config}, query, hits), {k}, "
                f"ascending={op.config.get('ascending')}"
            ),
            "batch_fitted": f"rescore(lambda query, hits: do.batch_scores({config}, query, hits), {k}, ascending=False",
            "predicate": f"keep(lambda hit, query: do.allowed({config}, query, hit)",
            "threshold": f"keep(lambda hit: hit['score'] >= {level}",
            "top": f"top_k({k}",
        }.get(op.does)
        if made is not None:
            op.form, op.parameters = "ready", ["hits", "query"] if op.does == "predicate" else op.parameters
            op.numbers.pop("level", None)
            self.globals.append(f"{op.name} = rt.ops.{made}, name={op.name!r})")
        return made

    def define(self, op, lanes=1):
        rng, lists = self.rng, op.kind not in ("rewrite", "route")
        op.parameters = [name for name in _needs(op.does) if name not in op.numbers]
        op.config["in_place"] = op.kind != "retrieve" and rng.random() < self.in_place
        if lists and self.odd(0.6):
            op.form, op.config = "block", op.config | {n: op.numbers[n] for n in ("k", "level") if n in op.numbers}
        self.globals.append(f"{op.name.upper()} = do.Config({_keywords(op.config)})")
        suits = op.rule and (not op.lies or op.does == "batch_fitted")
        if op.form == "block" or (suits and rng.random() < 0.35 and self.ready(op)):
            return op
        given = {name: name for name in _needs(op.does)}
        if "lanes" in given and (spelling := rng.choice(["lanes", "*lanes", None])) != "lanes":
            op.parameters = [spelling] if spelling else [f"hits_{letter}" for letter in "abcdefghij"[:lanes]]
            given["lanes"] = "lanes" if spelling else f"[{', '.join(op.parameters)}]"
        made = f"do.{op.does}({op.name.upper()}, {', '.join(given.values())})"
        body = f"return {made}"
        if self.remembers and lists and op.rule is None:
            op.parameters[:0] = ["context"] * (self.state == "context")
            if rng.random() < 0.6:
                made = f"[hit for hit in {made} if hit['id'] not in {self.state}.seen]"
            body = f"found = {made}\n{self.state}.seen = do.ids(found[:2])\nreturn found"
            # Whether it runs before or after its neighbour would be left to chance.
            self.style = "sync" if self.style == "pool" else self.style
        elif self.caches == "operators" and lists and "query" in given and rng.random() < 0.6:
            # A key that leaves out an argument would make a rule false.
            whole = op.rule or rng.random() < 0.5
            body = glue.CACHED.format(key=f"{op.name!r}, {', '.join(given.values()) if whole else 'query'}", made=made)
        elif lists and op.config["in_place"] and "hits" in given and rng.random() < 0.3:
            body = f"hits[:] = {made}\nreturn hits"
        elif lists and self.odd(0.2):
            op.form, body = "generator", f"yield from {made}"
        op.awaited = self.style == "async" and op.form == "function" and (op.does == "lane" or rng.random() < 0.4)
        return self.write(op, body)

    def write(self, op, body):
        rule = f", rule=rt.rules.{op.rule}" if op.rule else ""
        parameters = [*op.parameters, _keywords(op.numbers)]
        self.function(f"@rt.operator({op.kind!r}{rule})", op.name, parameters, body, op.awaited)
        return op

    def function(self, decorator, name, parameters, body, awaited):
        listed = ", ".join(filter(None, [self.owner[:-1], *parameters]))
        self.functions.append(f"{decorator}\n{'async ' * awaited}def {name}({listed}):\n{indent(body, '    ')}")

    def nest(self, takes):
        body = _Body(self, ["hits"] * takes, outermost=False)
        if takes:
            for _ in range(self.rng.randint(1, 2)):
                body.step(self.stage(), body.lists[-1:])
        else:
            body.step(self.fusion(2), body.lanes([self.lane(), self.lane()]))
        body.end(body.lists[-1], glue.PLAIN_ENDS)
        made = self.operator("rerank" if takes else "retrieve", "nest", None)
        made.parameters = ["query", *["hits"] * takes, *["context"] * (self.state == "context" and self.mess > 0)]
        made.awaited = self.style == "async"
        return self.write(made, body.text)

    # The pipeline.

    def pipeline(self, body):
        awaited, parameters = self.style == "async", ["query", f"top_n={self.top_n}"]
        if self.caches in ("search", "helper"):
            memoized = self.caches == "helper" and not awaited
            self.function("@functools.lru_cache(maxsize=256)" * memoized, "uncached", parameters, body, awaited)
            made = f"{'await ' * awaited}{self.owner}uncached(query, top_n)"
            body = f"return {made}" if memoized else glue.CACHED.format(key="query, top_n", made=made)
        self.function("@rt.pipeline", "search", parameters, body, awaited)

    def program(self):
        rng, body, used = self.rng, _Body(self, [], outermost=True), []
        if self.mess and self.state == "context":
            body.add("context = types.SimpleNamespace()")
        if self.remembers:
            body.add(f"{self.state}.seen = []")
        first = [self.nest(0) if rng.random() < 0.08 else self.lane() for _ in range(rng.choice([1, 2, 2, 3]))]
        loose = body.lanes(first)
        for _ in range(rng.randint(1, 4)):
            roll = rng.random()
            if len(loose) > 1 and roll < 0.1:
                loose = [body.assign(" + ".join(loose))]
            elif len(loose) > 1 and roll < 0.65:
                loose = [body.step(self.fusion(len(loose)), loose)]
            elif roll > 0.9:
                again = first[0].form != "block" and rng.random() < 0.4
                loose.append(body.step(first[0] if again else self.lane(), []))
            else:
                if used and rng.random() < 0.12:
                    stage = rng.choice(used)
                else:
                    stage = self.nest(1) if rng.random() < 0.08 else self.stage()
                    used += [stage] * (stage.form != "block")
                given = rng.choice(body.lists if rng.random() < 0.1 else loose)
                loose = [*(name for name in loose if name != given), body.step(stage, [given])]
        last = body.step(self.fusion(len(loose)), loose) if len(loose) > 1 else loose[0]
        if rng.random() < 0.1 and not self.caches:
            self.globals.append("@rt.operator('generate')\ndef answer(query, hits):\n    return f'{len(hits)} sources'")
            # An early return would be a search with no answer, whose ranking is still what it returns.
            body.end(last, ["return answer(query, {hits})", "return answer(query, {hits}[:{n}])"])
        else:
            body.end(last, glue.OTHER_ENDS if self.odd(1.5) else glue.PLAIN_ENDS)
        self.pipeline(body.text)
        changes = [_change(rng, self.operators) for _ in range(_CHANGES)]
        return self.finished(rng.choice([1, 3, 10, 10, 12, 20]), changes, plain=not self.mess)

    def around(self, template, place):
        """Lanes, fusion and reranker, with one piece of glue that is too lax to show until something is changed."""
        rng, body = self.rng, _Body(self, [], outermost=True)
        self.mess, self.remembers, self.caches, self.grain, self.state = 0, False, None, 1000, "STATE"
        self.declares, self.passes_limits = rng.choice([1, 1, 1, 0]), False
        first, second = (self.define(self.operator("retrieve", "lane", "Prefix()", k=4)) for _ in range(2))
        fusion = self.define(self.operator("fuse", "rrf", f"RRF(constant={_LEVEL}, limit={_K})", k=5, level=60), 2)
        rerank = self.define(self.operator("rerank", "pointwise", f"Pointwise({_K})", {"ascending": False}, k=3))
        lanes = body.lanes([first, second])

        def glued(hits, here, n, floor):
            return body.fill(template, hits, other=lanes[1], n=n, floor=floor, few=1) if here == place else hits

        fused = body.assign(body.call(fusion, [glued(lanes[0], "lane", 4, 0.01), lanes[1]]))
        ranked = body.assign(body.call(rerank, [glued(fused, "fusion", 5, 0.015)]))
        body.add(f"return {glued(ranked, 'reranker', 3, 0.04)}")
        self.pipeline(body.text)
        removals = [[first], [second], [fusion], [rerank], [first, rerank], [fusion, rerank]]
        settings = [(first, "k", 1), (fusion, "k", 0), (fusion, "k", 8), (rerank, "k", 5)]
        changes = [({op.name for op in ops}, {}) for ops in removals]
        changes += [(set(), {f"{op.name}.{parameter}": value}) for op, parameter, value in settings]
        changes.append(({rerank.name}, {f"{fusion.name}.level": 100, f"{fusion.name}.k": 8}))
        return self.finished(10, rng.sample(changes, len(changes)), plain=template in glue.PLAIN)

    def finished(self, searches, changes, *, plain):
        code = "\n\n".join(self.functions)
        helpers = [text for name, text in glue.HELPERS.items() if f"{name}(" in code]
        if self.owner:
            start = "def __init__(self):\n" + indent("\n".join(self.attributes) or "pass", "    ")
            code = "class Searcher:\n" + indent(f"{start}\n\n{code}", "    ") + "\n\nsearch = Searcher().search"
        source = "\n\n".join([_HEAD, *self.globals, *helpers, code]) + "\n"
        queries = [f"q{number}" for number in range(searches)]
        return Program(source, {op.name: op for op in self.operators}, plain, bool(self.caches), queries, changes)


class _Body:
    """The statements of the pipeline, or of an operator that calls others."""

    def __init__(self, author, lists, *, outermost):
        self.author, self.rng, self.lists, self.outermost, self.text = author, author.rng, lists, outermost, ""

    def add(self, statements):
        self.text += f"\n{statements}" if self.text else statements

    def named(self):
        self.lists.append(self.author.fresh("hits"))
        return self.lists[-1]

    def assign(self, expression):
        name = self.named()
        self.add(f"{name} = {expression}")
        return name

    def length(self):
        author, value = self.author, self.rng.choice([2, 3, 4, 5, 6, 7, 9])
        match self.rng.choice(["literal", "literal", "global", "attribute", "argument"]):
            case "global":
                author.globals.append(f"{(name := author.fresh('LIMIT'))} = {value}")
                return name
            case "attribute" if author.owner:
                author.attributes.append(f"{(name := author.fresh('self.limit'))} = {value}")
                return name
            case "argument" if self.outermost:
                return "top_n"
        return str(value)

    def fill(self, template, hits, **chosen):
        rng = self.rng
        other = rng.choice([name for name in self.lists if name != hits] or [hits])
        values = {"few": rng.choice([1, 1, 2, 3]), "floor": rng.choice([0, 0.005, 0.02, 0.1, 0.3])}
        values |= {"n": self.length() if "{n}" in template else "", "new": self.named() if "{new}" in template else ""}
        self.add(template.format(hits=hits, state=self.author.state, **{"other": other} | values | chosen))
        return values["new"]

    def glued(self, hits):
        if self.author.odd(1.3):
            return self.fill(self.rng.choice(glue.NOT_PLAIN), hits)
        return self.fill(self.rng.choice(glue.PLAIN), hits) if self.rng.random() < 0.17 else hits

    def end(self, hits, ends):
        self.fill(self.rng.choice(ends), self.glued(hits))

    def query(self, op):
        author, rng = self.author, self.rng
        earlier = rng.choice(self.lists) if self.lists else None
        if op.kind == "retrieve" and rng.random() < 0.12:
            does = rng.choice(["rewrite", "follow_up"]) if earlier else "rewrite"
            text = author.fresh("text")
            self.add(f"{text} = {self.call(author.define(author.operator('rewrite', does, None)), [earlier])}")
            return text
        if earlier and author.odd(1.5 if op.kind == "retrieve" else 0.2):
            return f"' '.join([query, *do.ids({earlier}[:1])])"
        return "query"

    def arguments(self, op, given, text="query"):
        """The function to call, then what to call it with."""
        op.calls += 1
        lists = iter(given)
        fixed = {"query": text, "context": "context", "*lanes": ", ".join(filter(None, given))}
        fixed["lanes"] = f"[{fixed['*lanes']}]"
        found = [fixed.get(name) or next(lists) for name in op.parameters]
        if op.numbers.get("k") is not None and self.author.passes_limits:
            if self.lists and self.author.odd(0.4):
                found.append(f"k=1 + min(len({self.rng.choice(self.lists)}), {self.rng.randint(1, 4)})")
            elif self.rng.random() < 0.25:
                found.append(f"k={self.length()}")
        return [op.name if op.form == "ready" else self.author.owner + op.name, *found]

    def call(self, op, given, text="query"):
        if op.kind in ("rewrite", "route") and "hits" not in op.parameters:
            given = []
        function, *arguments = self.arguments(op, given, text)
        made = f"{'await ' * op.awaited}{function}({', '.join(arguments)})"
        return f"list({made})" if op.form == "generator" else made

    def block(self, op, given, text):
        config, listed = op.name.upper(), f"[{', '.join(given)}]"
        numbers = {name: f"{config}.{name}" if name in op.config else value for name, value in op.numbers.items()}
        values = {"query": text, "lanes": listed, "hits": listed[1:-1]} | numbers
        declared = ", ".join(f"{name!r}: {value}" for name, value in numbers.items())
        rule = f", rule=rt.rules.{op.rule}" if op.rule else ""
        made = f"do.{op.does}({config}, {', '.join(str(values[name]) for name in _needs(op.does))})"
        name = self.named()
        self.add(
            f"with rt.step({op.kind!r}, name={op.name!r}, inputs={listed}, query={text}, "
            f"arguments={{{declared}}}{rule}) as step:\n    {name} = step.output({made})"
        )
        return name

    def step(self, op, given):
        author, rng = self.author, self.rng
        given = [self.glued(hits) for hits in given]
        text = self.query(op) if "query" in op.parameters else "query"
        if op.form == "block":
            return self.block(op, given, text)
        made = self.call(op, given, text)
        if not self.lists or not author.odd(2 if op.kind == "retrieve" else 0.7):
            return self.assign(made)
        earlier, otherwise = rng.choice(self.lists), given[0] if given else self.lists[-1]
        match rng.choice(["or", "short", "long", "route", "try"]):
            case "or":
                return self.assign(f"{earlier} or {made}")
            case "try":
                name = self.named()
                self.add(
                    f"try:\n    best = {earlier}[0]\n    {name} = {made}\nexcept IndexError:\n    {name} = {otherwise}"
                )
                return name
            case "route":
                route = author.define(author.operator("route", rng.choice(["route", "enough"]), None))
                condition = f"({self.call(route, [earlier])}) == 'yes'"
            case test:
                condition = f"len({earlier}) {'<' if test == 'short' else '>='} {rng.randint(1, 3)}"
        name = self.assign(otherwise)
        self.add(f"if {condition}:\n    {name} = {made}")
        return name

    def lanes(self, ops):
        author = self.author
        together = len(ops) > 1 and not author.remembers and all(op.form == "function" for op in ops)
        # Operators that enclose others may keep a list in the state, which threads would race for.
        if not together or author.style == "sync" or (author.mess and any(op.does == "nest" for op in ops)):
            return [self.step(op, []) for op in ops]
        calls = [self.arguments(op, [], self.query(op)) for op in ops]
        names = [self.named() for _ in ops]
        if author.style == "async":
            started = ", ".join(f"{function}({', '.join(arguments)})" for function, *arguments in calls)
            self.add(f"{', '.join(names)} = await asyncio.gather({started})")
        else:
            self.add("with ThreadPoolExecutor(2) as pool:")
            for name, call in zip(names, calls, strict=True):
                self.add(f"    {name}_future = pool.submit({', '.join(call)})")
            for name in names:
                self.add(f"    {name} = {name}_future.result()")
        return names


def _needs(does):
    return list(inspect.signature(getattr(behaviours, does)).parameters)[1:]


def _keywords(values):
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def program(seed):
    """Even seeds are free. Odd seeds take each piece of glue in turn, so that a short run misses none."""
    author = _Author(random.Random(seed))
    return author.around(*_GLUED[seed // 2 % len(_GLUED)]) if seed % 2 else author.program()


def _change(rng, operators):
    without, settings = set(), {}
    operators = [op for op in operators if op.kind != "route"]
    for op in rng.sample(operators, min(len(operators), rng.choice([1, 1, 1, 1, 2, 3]))):
        name = f"{op.name}#2" if op.calls > 1 and rng.random() < 0.3 else op.name
        options = [(n, _NUMBERS[n]) for n in op.numbers if op.form != "block" or n in op.config]
        if op.does in ("rrf", "weighted") and op.rule and not op.lies:
            options.append(("ties", ["id", "id_descending", "first_seen"]))
            options += [("combine", ["sum", "max"])] * (op.does == "weighted")
        if op.does in ("rrf", "weighted", "blend") and op.form != "block" and not op.lies:
            options.append(("rule", list(METHODS)))
        if options and rng.random() < 0.45:
            parameter, values = rng.choice(options)
            settings[f"{name}.{parameter}"] = rng.choice(values)
        else:
            without.add(name)
    return without, settings
