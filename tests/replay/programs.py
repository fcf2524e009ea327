"""Random retrieval programs, as data. `machines` runs them, with ranktrace and without."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import lru_cache

import ranktrace as rt
from ranktrace_evaluation.metrics import Judgments

DOCUMENTS = [f"d{number}" for number in range(9)]
K, LEVEL = rt.arg("k"), rt.arg("level")
GLUE = ("copy", "clone", "cut", "sort", "floor", "ids", "unique", "scale", "join")


@lru_cache(maxsize=1 << 16)
def noise(*key):
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest()) / 2**32


@dataclass
class Operator:
    name: str
    kind: str
    does: str
    """What the code really does; a function of `behaviours`."""
    rule: object = None
    lies: bool = False
    """The rule is not what the code does."""
    k: int | None = None
    level: float = 0
    options: dict = field(default_factory=dict)
    form: str = "function"
    """Or `block`, `ready` (from rt.ops), or `generator`, which the program reads to its end."""
    in_place: bool = False
    """It overwrites the scores of the candidates that it is given."""
    reuses: bool = False
    """It puts its result into the first list that it is given, and returns that."""
    inner: list = field(default_factory=list)
    salt: int = 0
    grain: int = 1000
    """How many different scores it gives. Few make ties."""


@dataclass
class Read:
    """One of the lists so far, perhaps through untraced code."""

    place: int
    glue: str | None = None
    size: int = 0
    other: int = 0
    """For `either`: the list taken instead, if the first is shorter than `size`. For `join`: the one appended."""


@dataclass
class Step:
    operator: Operator
    reads: list
    text: tuple = ("query",)
    """Or `("hop", list)`, or `("rewrite", operator, list or None)`."""
    k: tuple = ("default",)
    """Or `("literal",)`, or `("length", list, most)`."""
    when: tuple | None = None
    """`("short", list, size)` or `("route", operator, list or None)`. Otherwise the step gives `otherwise`."""
    otherwise: int = 0


@dataclass
class Program:
    steps: list
    result: Read
    operators: list
    answers: bool
    queries: list


class _Author:
    def __init__(self, rng):
        self.rng, self.operators = rng, []
        # Many programs are plain, so that long chains are reached before something makes them unknown.
        self.mess = rng.choice([0, 0, 0.1, 0.1, 0.3])
        self.grain = rng.choice([2, 4, 1000, 1000])
        self.in_place = rng.choice([0, 0, 0.6])

    def odd(self, times=1):
        return self.rng.random() < self.mess * times

    def operator(self, kind, does, rule=None, **more):
        salt = self.rng.getrandbits(20)
        made = Operator(f"{does}{len(self.operators)}", kind, does, rule, salt=salt, grain=self.grain, **more)
        self.operators.append(made)
        return made

    def lane(self):
        rng = self.rng
        options = {"empty": rng.choice([0, 0, 0.3, 1 if self.odd() else 0]), "repeats": rng.random() < 0.2}
        lies = self.odd(0.5)
        rule = rt.rules.Prefix() if lies or rng.random() < 0.7 else None
        made = self.operator("retrieve", "lane", rule, lies=lies, k=rng.randint(1, 7), options=options)
        made.form = rng.choice(["function"] * 5 + ["block"])
        return made

    def fusion(self, lanes):
        rng, k = self.rng, self.rng.choice([None, 2, 3, 4, 6])
        weights = rng.choice([None, None, [rng.choice([0, 0.5, 1, 2]) for _ in range(lanes)]])
        ties = rng.choice(["first_seen", "first_seen", "id", "id_descending"])
        options = {"weights": weights, "ties": ties}
        does = rng.choice(["rrf", "rrf", "rrf", "weighted", "dedupe"])
        if does == "dedupe":
            return self.operator("fuse", does, rt.rules.Dedupe(K), k=k)
        lies = self.odd(0.5)
        if lies:
            weights, ties = rng.choice([([1, *[0.9] * (lanes - 1)], ties), (weights, "id"), (None, "first_seen")])
        if does == "rrf":
            options["first_rank"] = rng.choice([0, 1])
            rule = rt.rules.RRF(constant=LEVEL, limit=K, weights=weights, first_rank=options["first_rank"], ties=ties)
        else:
            options["normalize"] = rng.choice([None, "minmax", "max"])
            rule = rt.rules.Weighted(weights=weights, limit=K, normalize=options["normalize"], ties=ties)
        options["keeps_scores"] = rng.random() < 0.1
        made = self.operator("fuse", does, rule, lies=lies, k=k, level=rng.choice([1, 60]), options=options)
        # The salt decides, since another draw would change the program that each kept seed stands for.
        if does == "weighted" and made.salt % 3 == 1 and not options["keeps_scores"]:
            options["combine"], made.rule = "max", replace(rule, combine="max")
        return made

    def stage(self):
        rng, rules = self.rng, rt.rules
        k, ascending, mode = rng.choice([None, None, 2, 3, 5]), rng.random() < 0.2, rng.choice(["multiply", "add"])
        if self.odd():
            kind, does, rule = rng.choice(
                [
                    ("filter", "capped", rules.Predicate()),
                    ("filter", "threshold", rules.Predicate()),
                    ("filter", "above_mean", rules.Predicate()),
                    ("rerank", "listwise", rules.Pointwise(K)),
                    ("rerank", "boost", rules.Pointwise(K)),
                    ("select", "dedupe", rules.TopK(K)),
                    ("rerank", "listwise", None),
                    ("expand", "neighbours", None),
                    ("expand", "with_neighbours", None),
                ]
            )
            options = {"mode": mode, "size": rng.randint(2, 6)}
            return self.operator(kind, does, rule, lies=rule is not None, k=k, level=0.3, options=options)
        kind, does, rule = rng.choice(
            [
                *[("filter", "predicate", rules.Predicate())] * 3,
                *[("rerank", "pointwise", rules.Pointwise(K, ascending=ascending))] * 3,
                *[("select", "top", rules.TopK(K))] * 2,
                ("rerank", "boost", rules.Boost(mode=mode, limit=K)),
                ("filter", "threshold", rules.Threshold(LEVEL)),
                ("filter", "dedupe", rules.Dedupe(K)),
            ]
        )
        k = rng.randint(1, 6) if does == "top" else k
        options = {"mode": mode, "ascending": ascending}
        return self.operator(kind, does, rule, k=k, level=rng.choice([0.02, 0.25, 0.5]), options=options)

    def dress(self, operator):
        rng = self.rng
        operator.in_place = rng.random() < self.in_place
        operator.reuses = operator.in_place and rng.random() < 0.3
        if rng.random() < 0.15:
            operator.form = "block"
        elif self.odd(0.3):
            operator.form, operator.reuses = "generator", False
        elif operator.does == "pointwise" and rng.random() < 0.5:
            operator.form, operator.in_place, operator.reuses = "ready", False, False
        return operator

    def read(self, place):
        rng = self.rng
        if not self.odd():
            return Read(place)
        return Read(place, rng.choice([*GLUE, "either"]), rng.randint(1, 7), rng.randint(0, place))

    def nest(self, takes):
        if takes:
            inner = [Step(self.dress(self.stage()), [self.read(place)]) for place in range(self.rng.randint(1, 2))]
        else:
            inner = [Step(self.lane(), []), Step(self.lane(), [])]
            inner.append(Step(self.dress(self.fusion(2)), [self.read(0), self.read(1)]))
        result = self.read(len(inner) - 1 + takes)
        return self.operator("rerank" if takes else "retrieve", "nest", inner=inner, options={"result": result})

    def step(self, operator, reads, made):
        """`made` lists come before it."""
        rng, step = self.rng, Step(operator, [self.read(place) for place in reads])
        earlier = rng.randrange(made) if made else None
        if operator.kind == "retrieve" and self.odd(2):
            rewrite = rng.random() < 0.5 or earlier is None
            source = rng.choice([None, earlier])
            step.text = ("rewrite", self.operator("rewrite", "rewrite"), source) if rewrite else ("hop", earlier)
        elif made and self.odd(0.3):
            step.text = ("hop", earlier)
        if operator.k is not None and self.odd():
            step.k = ("length", earlier, rng.randint(1, 4)) if made and rng.random() < 0.7 else ("literal",)
        if made and self.odd(0.5):
            step.otherwise = made - 1
            step.when = ("short", earlier, rng.randint(1, 3))
            if rng.random() < 0.4:
                step.when = ("route", self.operator("route", "route"), rng.choice([None, earlier]))
        return step

    def program(self):
        rng, steps, loose = self.rng, [], []

        def add(operator, reads):
            steps.append(self.step(operator, reads, len(steps)))
            loose[:] = [*(place for place in loose if place not in reads), len(steps) - 1]

        def again(kinds):
            used = [s.operator for s in steps if s.operator.kind in kinds]
            return rng.choice(used) if used and rng.random() < 0.12 else None

        for _ in range(rng.choice([1, 2, 2, 3])):
            add(again(["retrieve"]) or (self.nest(0) if rng.random() < 0.08 else self.lane()), [])
        for _ in range(rng.randint(1, 5)):
            roll = rng.random()
            if len(loose) > 1 and roll < 0.6:
                add(self.dress(self.fusion(len(loose))), list(loose))
            elif roll > 0.92:
                add(self.lane(), [])
            else:
                stage = again(["filter", "rerank", "select"]) or (
                    self.nest(1) if rng.random() < 0.08 else self.dress(self.stage())
                )
                add(stage, [rng.randrange(len(steps)) if rng.random() < 0.15 else rng.choice(loose)])
        if len(loose) > 1:
            add(self.dress(self.fusion(len(loose))), list(loose))
        queries = [f"q{number}" for number in range(rng.choice([1, 3, 10, 10, 12]))]
        return Program(steps, self.read(len(steps) - 1), self.operators, rng.random() < 0.1, queries)


def program(rng):
    return _Author(rng).program()


def change(rng, program):
    """Operators to remove, and settings, as `replay` takes them."""
    without, settings = set(), {}
    for operator in rng.sample(program.operators, min(len(program.operators), rng.choice([1, 1, 1, 2, 3]))):
        name = operator.name
        if sum(step.operator is operator for step in program.steps) > 1 and rng.random() < 0.3:
            name += "#2"
        options = []
        if operator.kind in ("retrieve", "fuse", "rerank", "select") and operator.does != "nest":
            options.append(("k", rng.randint(0, 8)))
        if operator.does in ("rrf", "threshold"):
            options.append(("level", rng.choice([0.01, 0.4, 5])))
        if operator.does in ("rrf", "weighted") and not operator.lies:
            options.append(("ties", rng.choice(["id", "id_descending", "first_seen"])))
        if "combine" in operator.options and not operator.lies:
            options.append(("combine", "sum"))
        if options and rng.random() < 0.45:
            parameter, value = rng.choice(options)
            settings[f"{name}.{parameter}"] = value
        else:
            without.add(name)
    return without, settings


def judgments(rng):
    grades = {key: rng.choice([0, 1, 1, 2, 3]) for key in rng.sample(DOCUMENTS, rng.randint(1, 6))}
    aliases = {key: rng.choice(DOCUMENTS) for key in rng.sample(DOCUMENTS, rng.choice([0, 0, 3]))}
    return Judgments(grades, aliases, frozenset(rng.sample(DOCUMENTS, rng.choice([0, 0, 0, 1]))))
