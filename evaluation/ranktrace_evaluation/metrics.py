"""The metric engine. A metric is a hashable value that parses from its name, conventions included."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, filterfalse, islice, repeat

from ranktrace.internal import InputError


@dataclass(frozen=True, slots=True)
class Judgments:
    """The labels of one query.

    `grades` holds each judged id. `aliases` maps a candidate's id to the id it is judged under, such as a chunk's
    parent document. `ignored` candidate ids are taken out of a ranking before it is scored. `ages` holds, for temporal
    recall, the days between each judged document's timestamp and the query's time anchor.

    Where the judged ids stand for passages, candidates get their aliases `by_text`. One that holds several passages has
    the first as its alias, and the others in `further`. Those that had no text to match are `unread`.
    """

    grades: Mapping[str, float]
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()
    ages: Mapping[str, float] = field(default_factory=dict)
    by_text: bool = False
    further: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unread: frozenset[str] = frozenset()

    def key(self, candidate_id: str) -> str:
        """The id under which a candidate is judged."""
        return self.aliases.get(candidate_id, candidate_id)

    def keys(self, candidate_id: str) -> tuple[str, ...]:
        """Every id under which a candidate is judged."""
        return self.key(candidate_id), *self.further.get(candidate_id, ())


_Formula = Callable[[Sequence[float], Mapping[str, float], int | None], float]


def _dcg(gains: Sequence[float]) -> float:
    return sum([gains[at] / math.log2(at + 2) for at in compress(count(), gains)])


def _ndcg(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    return _dcg(gains) / _dcg(sorted(all_gains.values(), reverse=True)[:k])


def _recall(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    # An exact sum, so that finding everything is 1.0 in whatever order it was found.
    return math.fsum(filter(None, gains)) / math.fsum(all_gains.values())


def _precision(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    return sum(gains) / (k or len(gains))


def _mrr(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    return 1 / next(compress(count(1), gains), math.inf)


def _map(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    return sum([found / rank for found, rank in enumerate(compress(count(1), gains), 1)]) / len(all_gains)


def _hit_rate(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    return float(any(gains))


def _judged(gains: Sequence[float], all_gains: Mapping[str, float], k: int | None) -> float:
    return sum(gains) / len(gains)


@dataclass(frozen=True, slots=True)
class _Family:
    formula: _Formula
    options: tuple[str, ...]
    spellings: tuple[str, ...]


ANSWER_METRICS = ("token_f1", "exact_match", "faithfulness", "answer_relevancy", "correctness")
FAMILIES = {
    "ndcg": _Family(_ndcg, ("rel", "gain"), ()),
    "recall": _Family(_recall, ("rel",), ("r",)),
    "precision": _Family(_precision, ("rel",), ("p", "prec")),
    "mrr": _Family(_mrr, ("rel",), ("rr", "recip_rank", "reciprocal_rank")),
    "map": _Family(_map, ("rel",), ("ap", "average_precision")),
    "hit_rate": _Family(_hit_rate, ("rel",), ("hit", "hitrate", "hr", "success", "accuracy")),
    "judged": _Family(_judged, (), ()),
    "temporal_recall": _Family(_recall, ("rel", "half_life"), ()),
}
_SPELLINGS = {spelling: name for name, family in FAMILIES.items() for spelling in (name, *family.spellings)}
_NAME = re.compile(
    r"(?P<family>[a-z_]+?)(?:_cut|_at)?(?:\((?P<before>[^()]*)\))?(?:[@_.]?(?P<k>[0-9]{1,9}))?(?:\((?P<after>[^()]*)\))?"
)
_GAINS = {"linear": "linear", "exp": "exp", "exponential": "exp"}
DEFAULT_K = 10
_HALF_LIFE_DAYS = 30.0
# 2 ** grade must leave room to be summed in a float.
_MAX_EXPONENT = 1000


@dataclass(frozen=True, slots=True)
class Metric:
    """A per-query measure between 0 and 1, such as `ndcg@10` or `recall(rel=2)@100`.

    `rel` is the least grade that counts as relevant; without it, any grade above zero does. `gain` is `linear` (the
    grade) or `exp` (2 ** grade - 1). `half_life` is in days.
    """

    family: str
    k: int | None = None
    rel: float | None = None
    gain: str = "linear"
    half_life: float = _HALF_LIFE_DAYS

    @classmethod
    def parse(cls, name: str | Metric) -> Metric:
        if isinstance(name, Metric):
            return name
        found = _NAME.fullmatch(re.sub(r"(?<=[a-z])[- ](?=[a-z])", "_", str(name).lower()).replace(" ", ""))
        if str(name).lower() in ANSWER_METRICS:
            raise InputError(
                f"{name} scores a generated answer, not a ranking. Leave it out here; then, for a pipeline that ends "
                f"in a `generate` operator, give the run to `ranktrace answers` with --metric {name}."
            )
        if not found or found["family"] not in _SPELLINGS:
            raise InputError(
                f"unknown metric {name!r}. Use one of {', '.join(FAMILIES)}, with an optional cut-off and options, "
                "as in ndcg@10, map, recall(rel=2)@100 or ndcg(gain=exp)@10."
            )
        family = _SPELLINGS[found["family"]]
        k = int(found["k"]) if found["k"] else None
        if k == 0:
            raise InputError(f"metric {name!r} has a cut-off of 0. Use 1 or more, or none for the whole ranking.")
        options = _options(name, family, f"{found['before'] or ''},{found['after'] or ''}")
        gain = options.get("gain", "linear")
        if gain not in _GAINS:
            raise InputError(f"metric {name!r} has an unknown gain. Use gain=linear or gain=exp.")
        rel = _positive(name, "rel", options["rel"]) if "rel" in options else None
        half_life = _positive(name, "half_life", options["half_life"]) if "half_life" in options else _HALF_LIFE_DAYS
        return cls(family, k, rel, _GAINS[gain], half_life)

    def __str__(self) -> str:
        options = [] if self.rel is None else [f"rel={self.rel:.15g}"]
        if self.gain != "linear":
            options.append(f"gain={self.gain}")
        if self.half_life != _HALF_LIFE_DAYS:
            options.append(f"half_life={self.half_life:.15g}")
        return self.family + (f"({','.join(options)})" if options else "") + (f"@{self.k}" if self.k else "")

    @property
    def credits_repeats(self) -> bool:
        """A second chunk of a document adds no relevance, but it is as judged as the first."""
        return self.family == "judged"

    def gains(self, judgments: Judgments) -> dict[str, float]:
        """Each judged id that is worth something under this metric, with its positive gain."""
        if self.family == "judged":
            return dict.fromkeys(judgments.grades, 1.0)
        least = self.rel or math.ulp(0.0)
        grades = {key: float(grade) for key, grade in judgments.grades.items() if grade >= least}
        if self.family == "temporal_recall":
            return self._by_age(grades, judgments.ages)
        if self.family != "ndcg":
            return dict.fromkeys(grades, 1.0)
        if self.gain == "linear":
            return grades
        if any(grade > _MAX_EXPONENT for grade in grades.values()):
            raise InputError(f"{self} cannot raise 2 to a grade of {max(grades.values()):g}. Use the linear gain.")
        return {key: 2.0**grade - 1 if grade >= 1 else math.expm1(grade * math.log(2)) for key, grade in grades.items()}

    def value(self, gain_by_rank: Sequence[float], all_gains: Mapping[str, float]) -> float:
        """The metric of a ranking, given the gain at each of its ranks and what `gains` returned."""
        if not all_gains or not len(gain_by_rank):
            return 0.0
        if self.k is not None and len(gain_by_rank) > self.k:
            gain_by_rank = gain_by_rank[: self.k]
        return FAMILIES[self.family].formula(gain_by_rank, all_gains, self.k)

    def value_at(self, ranks: Mapping[str, int], length: int, all_gains: Mapping[str, float]) -> float:
        """The metric of a ranking of this length, given the first rank of each id, which several may share.

        Recall counts them all, and precision their rank once. For nDCG and MAP the nth to be found is at rank n at
        best, as in the ideal ranking, so that neither exceeds 1.
        """
        last = min(length, self.k or length)
        found = sorted((ranks[key], -gain) for key, gain in all_gains.items() if ranks.get(key, math.inf) <= last)
        if not found:
            return 0.0
        if self.family == "map":
            return sum([n / max(n, rank) for n, (rank, _) in enumerate(found, 1)]) / len(all_gains)
        gain_by_rank = [0.0] * (max(last, len(found)) if self.family == "ndcg" else last)
        for n, (rank, loss) in enumerate(found, 1):
            at = (max(n, rank) if self.family == "ndcg" else rank) - 1
            gain_by_rank[at] = 1.0 if self.family == "precision" else gain_by_rank[at] - loss
        return self.value(gain_by_rank, all_gains)

    def score(self, ids: Sequence[str], judgments: Judgments) -> float:
        """The metric of a ranking, in the order given. A repeated id or key keeps its rank and is not relevant."""
        all_gains = self.gains(judgments)
        if judgments.further and not self.credits_repeats:
            kept = [id for id in ids if id not in judgments.ignored]
            ranks = {key: rank for rank in range(len(kept), 0, -1) for key in judgments.keys(kept[rank - 1])}
            return self.value_at(ranks, len(kept), all_gains)
        claim = all_gains.get if self.credits_repeats else all_gains.copy().pop
        return self.value(list(map(claim, islice(_keys(ids, judgments), self.k), repeat(0.0))), all_gains)

    def _by_age(self, relevant: Mapping[str, float], ages: Mapping[str, float]) -> dict[str, float]:
        if undated := [key for key in relevant if key not in ages]:
            raise InputError(
                f"{self} needs the age of relevant document {undated[0]!r}. Give its query a `time_anchor`, "
                "and pass a corpus in which the document has a `timestamp`."
            )
        # Only ratios matter, so the nearest document weighs 1: old collections would otherwise underflow to zero.
        nearest = min((abs(ages[key]) for key in relevant), default=0.0)
        return {key: max(0.5 ** ((abs(ages[key]) - nearest) / self.half_life), math.ulp(0.0)) for key in relevant}


def parse_metrics(metrics: str | Iterable[str | Metric]) -> tuple[Metric, ...]:
    return tuple(dict.fromkeys(map(Metric.parse, [metrics] if isinstance(metrics, str) else metrics)))


def cutoff(metrics: Iterable[Metric]) -> int:
    """The last rank at which a document counts as delivered: the first cut-off among the metrics."""
    return next((metric.k for metric in metrics if metric.k), DEFAULT_K)


def score_all(metrics: Iterable[Metric], ids: Sequence[str], judgments: Judgments) -> list[float]:
    """`Metric.score` for each metric, looking through a long ranking only once."""
    if judgments.further:
        return [metric.score(ids, judgments) for metric in metrics]
    keys = list(_keys(ids, judgments))
    places = {key: keys.index(key) for key in judgments.grades.keys() & keys}
    scores = []
    for metric in metrics:
        all_gains, gain_by_rank = metric.gains(judgments), [0.0] * len(keys)
        if metric.credits_repeats:
            gain_by_rank = list(map(all_gains.get, keys[: metric.k], repeat(0.0)))
        else:
            for key, at in places.items():
                gain_by_rank[at] = all_gains.get(key, 0.0)
        scores.append(metric.value(gain_by_rank, all_gains))
    return scores


def _keys(ids: Iterable[str], judgments: Judgments) -> Iterable[str]:
    kept = filterfalse(judgments.ignored.__contains__, ids) if judgments.ignored else ids
    return map(judgments.key, kept) if judgments.aliases else kept


def _options(name: str, family: str, text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    allowed = FAMILIES[family].options
    for pair in filter(None, text.split(",")):
        option, _, value = pair.partition("=")
        if option not in allowed or option in options:
            takes = f"{' and '.join(allowed)}, once" if allowed else "no options"
            raise InputError(f"metric {name!r} cannot take {pair!r}: {family} takes {takes}.")
        options[option] = value
    return options


def _positive(name: str, option: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"metric {name!r} has {option}={text}. Give a number above zero.")
    return value


DEFAULT_METRICS = tuple(
    map(Metric.parse, ("ndcg@10", "recall@10", "precision@10", "mrr@10", "map", "hit_rate@10", "judged@10"))
)
