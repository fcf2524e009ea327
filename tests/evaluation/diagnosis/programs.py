"""Drawn search programs that keep their own books. Nothing here imports ranktrace: `operator` is handed in."""

import random
from collections import Counter
from dataclasses import dataclass, field

DOCUMENTS = [f"d{n}" for n in range(14)]
GLUE = ("slice", "slice", "page", "filter", "sort", "dedupe")
OPERATORS = ("acl", "rerank", "top", "scorer", "flaky")


def draw(chance):
    chunked = chance.random() < 0.3
    lanes = iter(range(100))

    def lane():
        # Two lanes may be calls of one operator.
        name = "bm25" if chance.random() < 0.2 else f"lane{next(lanes)}"
        found = "lane", name, chance.choice(["sound"] * 3 + ["fails", "skipped"])
        return ("head", found, chance.randint(2, 6)) if chance.random() < 0.1 else found

    def stage(inner, depth):
        if depth and chance.random() < 0.12:
            body = (chance.choice(["acl", "rerank"]), stages(("given",), 0), chance.randint(2, 7))
            return "outer", inner, stages(body, 0)
        return chance.choice(chance.choice([GLUE, OPERATORS])), inner, chance.randint(2, 7)

    def stages(inner, depth):
        for _ in range(chance.randrange(3)):
            inner = stage(inner, depth)
        return inner

    def tree(depth):
        kind = chance.choice(["fuse", "fuse", "distinct", "join", "hybrid"]) if depth > chance.random() else "lane"
        if kind == "lane":
            return stages(lane(), depth)
        if kind == "hybrid":
            return stages(("hybrid", ("fuse", [tree(depth - 1), tree(0)], 9)), depth)
        return stages((kind, [tree(depth - 1) for _ in range(chance.randint(2, 3))], chance.randint(4, 12)), depth)

    program = tree(chance.choice([1, 1, 2]))
    if chunked:
        program = stages((chance.choice(["parents", "to_parents"]), program, 0), 0)
    if chance.random() < 0.25:
        program = stages(("fatal", program, 0), 0)
    return program, chunked


def ids(hits):
    return [hit["id"] for hit in hits]


def documents(hits):
    return [hit.get("parent_id", hit["id"]) for hit in hits]


def distinct(hits):
    seen = set()
    return [hit for hit in hits if not (hit["id"] in seen or seen.add(hit["id"]))]


@dataclass(eq=False)
class Step:
    label: str
    sources: list
    hits: list
    failed: bool = False
    encloses: bool = False
    traced: bool = True

    @property
    def entered(self):
        return {doc for source in self.sources for doc in documents(source.hits)}

    @property
    def ranks(self):
        """The best of each document in its output."""
        return {doc: documents(self.hits).index(doc) + 1 for doc in documents(self.hits)}

    def rank_on_entry(self, doc):
        return min(source.ranks[doc] for source in self.sources if doc in source.ranks)

    @property
    def dropped(self):
        return set() if self.failed else self.entered - set(documents(self.hits))


@dataclass
class Flow:
    """A list in the program's hands, and the steps whose outputs it was made from."""

    hits: list
    sources: list = field(default_factory=list)


class Search:
    def __init__(self, program, chunked, seed, operator):
        self.program, self.chunked, self.operator = program, chunked, operator
        self.chance = random.Random(seed)
        self.steps, self.calls, self.places = [], Counter(), Counter()
        self.given, self.last, self.crashed = [], None, False
        self.ambiguous = False
        """Another program could have left the same record, with a drop in another piece of untraced code."""

    def __call__(self, query):
        self.last = Flow([])
        self.last = self.settled(self.run(self.program), "before the result")
        return self.last.hits

    def settled(self, flow, place, fusion=None):
        """Code between operators is a step once its list is handed on, if it changed that list."""
        sources = [source for source in self.steps if source in flow.sources and source.hits]
        if not sources or (len(sources) == 1 and ids(sources[0].hits) == ids(flow.hits)):
            return Flow(flow.hits, sources)
        # A list of which no hit is left could have been cut here or thrown away anywhere,
        # and one that equals an earlier list could be a copy of that.
        marks = {hit["mark"] for hit in flow.hits}
        self.ambiguous |= any(marks.isdisjoint(hit["mark"] for hit in source.hits) for source in sources)
        self.ambiguous |= any(self.could_be(flow.hits, step.hits) for step in self.steps)
        first = sources[0]
        while not first.traced:
            first = first.sources[0]
        place = f"between {first.label} and {fusion}" if fusion else place
        self.places[place] += 1
        label = f"untraced code {place}" + (f" ({self.places[place]})" if self.places[place] > 1 else "")
        self.steps.append(Step(label, sources, flow.hits, traced=False))
        return Flow(flow.hits, self.steps[-1:])

    def could_be(self, hits, earlier):
        """Scores tell two lists of the same ids apart, unless the program kept older ones than the record has."""
        stale = any(hit.get("stale") for hit in hits)
        return ids(hits) == ids(earlier) and (stale or [h["score"] for h in hits] == [h["score"] for h in earlier])

    def call(self, kind, name, flows, work, recorded=lambda answer: answer):
        self.calls[name] += 1
        label = name if self.calls[name] == 1 else f"{name}#{self.calls[name]}"
        flows[:] = [self.settled(flow, f"before {label}", label if kind == "fuse" else None) for flow in flows]
        step = Step(label, [source for flow in flows for source in flow.sources], [])
        lists = [flow.hits for flow in flows]
        if kind == "fuse":
            traced = self.operator(kind, name=name)(lambda *lanes: work(step, *lanes))
        elif flows:
            traced = self.operator(kind, name=name)(lambda hits: work(step, hits))
        else:
            traced, lists = self.operator(kind, name=name)(lambda query: work(step)), ["q"]
        try:
            step.hits = recorded(traced(*lists))
        except TimeoutError:
            step.failed = True
        self.steps.append(step)
        return Flow(step.hits, [step])

    def scored(self, hits):
        """With new scores, which mark where each hit has been."""
        return [hit | {"score": (score := self.chance.random()), "mark": score, "stale": False} for hit in hits]

    def ranked(self, hits):
        return sorted(self.scored(hits), key=lambda hit: -hit["score"])

    def lane(self, name, health):
        unlucky = self.chance.random() < 0.4

        def retrieve(step):
            if health == "fails" and unlucky:
                raise TimeoutError
            if not self.chunked:
                return self.ranked({"id": doc} for doc in self.chance.sample(DOCUMENTS, 8))
            chunks = [{"id": f"c{n}{doc}", "parent_id": doc} for doc in DOCUMENTS for n in range(2)]
            return self.ranked(self.chance.sample(chunks, 9))

        return Flow([]) if health == "skipped" and unlucky else self.call("retrieve", name, [], retrieve)

    def enclosing(self, kind, name, flows, body):
        def work(step, *given):
            self.given.append(flows[0] if flows else None)
            flow = self.settled(self.run(body), f"inside {step.label}")
            self.given.pop()
            step.sources, step.encloses = flow.sources, True
            return flow.hits

        return self.call(kind, name, flows, work)

    def run(self, program):
        match program:
            case ("lane", name, health):
                return self.lane(name, health)
            case ("given",):
                return self.given[-1]
            case ("hybrid", body):
                return self.enclosing("retrieve", "hybrid", [], body)
            case ("outer", inner, body):
                return self.enclosing("rerank", "outer", [self.run(inner)], body)
            case (kind, list(lanes), n):
                return self.combined(kind, [self.run(lane) for lane in lanes], n)
            case (kind, inner, n):
                return self.changed(kind, self.run(inner), n)

    def combined(self, kind, flows, n):
        if kind == "join":
            return Flow([hit for flow in flows for hit in flow.hits], [each for flow in flows for each in flow.sources])
        order = self.ranked if kind == "fuse" else list
        return self.call("fuse", kind, flows, lambda _, *lanes: order(distinct([h for l in lanes for h in l]))[:n])  # noqa: E741

    def changed(self, kind, flow, n):
        banned = self.chance.sample(DOCUMENTS, 3)

        def allowed(hits):
            return [hit for hit, doc in zip(hits, documents(hits), strict=True) if doc not in banned]

        def parents(hits):
            return distinct([{"id": h["parent_id"], "score": h["score"], "mark": h["mark"]} for h in hits])

        def flaky(step, hits):
            if self.chance.random() < 0.4:
                raise TimeoutError
            return self.ranked(hits)

        glue = {
            "slice": lambda hits: hits[:n],
            "page": lambda hits: hits[1:n],
            "filter": allowed,
            "sort": lambda hits: sorted(hits, key=lambda hit: -hit["score"]),
            "dedupe": distinct,
            "parents": parents,
        }
        operators = {
            "acl": ("filter", lambda _, hits: allowed(hits)),
            "rerank": ("rerank", lambda _, hits: self.ranked(hits)[: n + 2]),
            "top": ("select", lambda _, hits: hits[:n]),
            "to_parents": ("expand" if len(flow.sources) % 2 else "select", lambda _, hits: parents(hits)),
            "flaky": ("rerank", flaky),
            "fatal": ("rerank", flaky),
        }
        if kind in glue:
            return Flow(glue[kind](flow.hits), flow.sources)
        if kind == "head":
            head = self.call("rerank", kind, [Flow(flow.hits[:n], flow.sources)], lambda _, hits: self.ranked(hits))
            return Flow(head.hits + flow.hits[n:], flow.sources + head.sources)
        if kind == "scorer":
            scored = self.scored(flow.hits)
            made = self.call("rerank", kind, [flow], lambda _, hits: [h["score"] for h in scored], lambda _: scored)
            pairs = sorted(zip(scored, flow.hits, strict=True), key=lambda pair: -pair[0]["score"])[:n]
            # Some callers pass on the hits as they were, with their old scores.
            hits = [new | {"score": old["score"], "stale": True} if n % 2 else new for new, old in pairs]
            return Flow(hits, made.sources)
        flows = [flow]
        made = self.call(operators[kind][0], kind, flows, operators[kind][1])
        if kind == "fatal" and made.sources[0].failed:
            self.crashed = True
            raise RuntimeError
        return flows[0] if made.sources[0].failed else made

    def follows_fatal(self, label):
        labels = [step.label for step in self.steps]
        return "fatal" in labels and label in labels[labels.index("fatal") + 1 :]

    def beside(self, step, doc):
        """Whether a step that did not feed this one had the document."""
        above = [step]
        for each in above:
            above += each.sources
        return any(doc in other.ranks or doc in other.entered for other in self.steps if other not in above)

    def fate(self, doc, k):
        """The cause, and the step that it names."""
        if self.crashed:
            return "error", None
        if doc in (final := documents(self.last.hits)):
            return "delivered" if final.index(doc) < k else "below_k", None
        if droppers := [step for step in self.steps if doc in step.dropped]:
            return "dropped", droppers[-1].label
        failed = any(step.failed and not step.label.startswith("flaky") for step in self.steps)
        return "error" if failed else "never_retrieved", None
