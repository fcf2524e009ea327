"""Scoring the answers of stored runs. No pipeline is run, and nothing is written to the store."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from ranktrace.internal import MAX_TEXT, MAX_VALUE, PIPELINE, Call, Displayable, InputError, Trace, name_of
from ranktrace_collector import Location, open_store
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.datasets import ColumnNames, Source
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.runs import JudgedQuery, Run, model_usage, search_cost
from ranktrace_evaluation.statistics import interval
from ranktrace_experiments.prompts import TOP_GRADE, Grades, Progress, documents, fill, grades, language_model, tagged
from ranktrace_experiments.stages.basic import Chunk
from ranktrace_experiments.sweeps.record import sweeps
from ranktrace_experiments.texts import Texts, stored_runs, text_of
from ranktrace_integrations.language_models import LanguageModel, Usage

REFERENCE_FIELDS = ("answer", "answers", "reference_answer", "reference", "ground_truth")
_REDACTED = re.compile(r"\[(?:email|card|phone|secret|redacted)\]")
Need = Literal["query", "references", "context"]

_ARTICLES = frozenset(("a", "an", "the"))
# Chinese and Japanese have no spaces, so each of their characters is a token.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_SCALE = "\nReply with 0, 1 or 2, and nothing else."

FAITHFULNESS = """\
{context}

{answer}

Do the documents support what the answer says? Use only the documents, not what you know.
0: its main claim is not in them, or they contradict it
1: they support its main claim, but not all of the rest
2: they support all of it, or it only says that it cannot answer"""

RELEVANCY = """\
{query}

{answer}

Does the answer address the query? Do not judge whether it is true.
0: it is about something else, or declines to answer
1: it addresses a part of the query, or is evasive
2: it addresses all of the query directly"""

CORRECTNESS = """\
{query}

{references}

{answer}

Each reference is a correct answer to the query. Does the answer say the same as one of them, in any words?
0: no, or it contradicts them
1: in part
2: yes"""

_LACKING = {
    "query": "the query's text was redacted or not recorded; pass --queries",
    "references": "the query has no reference answer; give it an `answer` field, and pass --queries",
    "context": "the texts that the generator was given are not known; pass the --corpus that has them",
}

Outcome = float | str
"""A score, or why there is none."""


@dataclass(frozen=True)
class Answer:
    """What a metric is given."""

    query_id: str
    query: str | None
    """None if it was redacted, and the queries were not given."""
    text: str
    references: tuple[str, ...] = ()
    """The correct answers that the query came with."""
    context: tuple[str, ...] | None = None
    """The texts of the candidates that the generator was given. None unless the corpus has them all."""
    metadata: Mapping[str, Any] = field(default_factory=dict)


Function = Callable[[Answer], float | None]


@dataclass(frozen=True)
class AnswerMetric:
    name: str
    needs: tuple[Need, ...] = ()
    function: Function | None = None
    template: str | None = None
    """For one that a language model judges."""

    def prompt(self, answer: Answer) -> str:
        return fill(
            f"{self.template}{_SCALE}",
            query=tagged("query", answer.query or ""),
            answer=tagged("answer", answer.text),
            references="\n".join(tagged("reference", text) for text in answer.references),
            context=documents(answer.context or [""]),
        )


def tokens(text: str) -> list[str]:
    """As SQuAD's: in lower case, without punctuation or English articles."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(letter for letter in plain if unicodedata.category(letter)[0] not in "PS")
    words = _TOKEN.findall(kept)
    # An answer that is only "A" or "+" must not match every other such answer.
    return [word for word in words if word not in _ARTICLES] or words or plain.split()


def token_f1(answer: Answer) -> float:
    said = Counter(tokens(answer.text))
    wanted = (Counter(tokens(reference)) for reference in answer.references)
    return max(2 * (said & each).total() / (said.total() + each.total()) for each in wanted)


def exact_match(answer: Answer) -> float:
    return float(tokens(answer.text) in map(tokens, answer.references))


BUILT_IN = {
    metric.name: metric
    for metric in (
        AnswerMetric("token_f1", ("references",), token_f1),
        AnswerMetric("exact_match", ("references",), exact_match),
        AnswerMetric("faithfulness", ("context",), template=FAITHFULNESS),
        AnswerMetric("answer_relevancy", ("query",), template=RELEVANCY),
        AnswerMetric("correctness", ("query", "references"), template=CORRECTNESS),
    )
}


def _metric(metric: str | Function) -> AnswerMetric:
    if callable(metric):
        return AnswerMetric(name_of(metric), function=metric)
    if ":" in metric:
        ref = CallableRef.parse(metric)
        return AnswerMetric(ref.name, function=ref.resolve(Path.cwd()))
    if metric not in BUILT_IN:
        raise InputError(
            f"unknown answer metric {metric!r}. Use {', '.join(BUILT_IN)}, or MODULE:FUNCTION for your own."
        )
    return BUILT_IN[metric]


@dataclass(frozen=True)
class AnswerMetricResult:
    mean: float | None
    """The mean over the queries that were scored, from 0 to 1. None if none was."""
    interval: tuple[float, float] | None
    """The 95% confidence interval of `mean`."""
    n: int
    """How many queries were scored. One that failed scores zero."""
    bounds: tuple[float, float]
    """The least and the most that the mean over all queries can be, whatever the unscored ones deserve."""
    unscored: Mapping[str, int]
    """How many queries were not scored, by reason."""
    model_labelled_by: str | None
    """The language model that judged this metric. None if it is computed."""


@dataclass(frozen=True)
class QueryAnswer:
    query_id: str
    answer: str | None
    """The generated text, after redaction. None if it was not recorded."""
    error: str | None
    """Why the query failed. None if it did not."""
    scores: Mapping[str, float | None]
    """Its score on each metric, from 0 to 1, or None where it is unscored."""


@dataclass(frozen=True)
class RunAnswers:
    run: str
    name: str
    n: int
    failed: int
    metrics: Mapping[str, AnswerMetricResult]
    """The result of each answer metric, by name."""
    input_tokens: float | None
    """The mean tokens that the pipeline's language models read in a query that succeeded. None if not counted."""
    output_tokens: float | None
    """The same for the tokens that they wrote."""
    cost_per_1000: float | None
    queries: tuple[QueryAnswer, ...]
    """Each query's answer and scores."""


@dataclass(frozen=True)
class AnswerScores(Displayable):
    runs: tuple[RunAnswers, ...]
    """The scores of each run."""
    usage: Usage
    """The replies, tokens and cost of the model that judged."""
    warnings: tuple[str, ...]


def score_answers(
    runs: str | Iterable[str],
    metrics: str | Function | Iterable[str | Function] | None = None,
    *,
    model: str | LanguageModel | None = None,
    dataset: Source | None = None,
    split: str = "test",
    queries: Source | None = None,
    corpus: Source | None = None,
    columns: ColumnNames | None = None,
    concurrency: int = 4,
    db: Location = None,
    progress: Progress | None = None,
) -> AnswerScores:
    """Score each run's answers. By default, on every built-in metric that what was given allows.

    A metric is a built-in's name, or a function (or `MODULE:FUNCTION`) from an `Answer` to 0 to 1, or to None.
    """
    named = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
    asked = list(dict.fromkeys(map(_metric, named)))
    if len({metric.name for metric in asked}) < len(asked):
        raise InputError("two metrics have one name. Give each function its own.")
    stored = stored_runs(runs, db)
    for run in stored:
        _require_answers(run)
    if model is None and (judged := [metric.name for metric in asked if metric.template]):
        raise InputError(f"{judged[0]} is judged by a language model. Name one with --model PROVIDER:NAME.")
    judge = None if model is None else language_model(model, concurrency)
    texts = Texts(dataset, queries, corpus, split, columns)
    answers = _read_answers(stored, texts, db)
    known = [answer for each in answers.values() for answer in each.values()]
    chosen = asked or [metric for metric in BUILT_IN.values() if judge or not metric.template]
    obstacles = {m.name: _lacking(m, known[0]) for m in chosen if known and all(_lacking(m, each) for each in known)}
    if obstacles and (asked or len(obstacles) == len(chosen)):
        name, why = next(iter(obstacles.items()))
        raise InputError(f"{name} can score no answer: {why}.{'' if asked or judge else ' Or judge with --model.'}")
    chosen = [metric for metric in chosen if metric.name not in obstacles]

    # A user's function runs first, so that a mistake in it costs no tokens.
    outcomes = {m.name: [_computed(m, answer) for answer in known] for m in chosen if not m.template}
    wanted = [m.prompt(each) for m in chosen if m.template for each in known if not _lacking(m, each)]
    found = grades(judge, wanted, concurrency, progress) if judge else Grades({}, {}, Usage())
    outcomes |= {m.name: [_judged(m, answer, found) for answer in known] for m in chosen if m.template}

    rows = iter(zip(*outcomes.values(), strict=True))
    by_model = {metric.name: judge.name if judge and metric.template else None for metric in chosen}
    results = []
    for run in stored:
        scored = {query: dict(zip(outcomes, next(rows), strict=True)) for query in answers[run.id]}
        results.append(_run_result(run, scored, by_model))
    skipped = [f"{name} was left out: {why}." for name, why in obstacles.items()]
    warnings = (*texts.warnings, *skipped, *found.warnings("those answers stay unscored"))
    return AnswerScores(tuple(results), found.usage, warnings)


def _read_answers(runs: Sequence[Run], texts: Texts, db: Location) -> dict[str, dict[str, Answer]]:
    """By run and query, those that can be scored."""
    contexts = _contexts(runs, texts, db) if texts.corpus is not None else {}
    found: dict[str, dict[str, Answer]] = {run.id: {} for run in runs}
    for run in runs:
        for query in run.queries:
            if query.error is None and (call := _generator(query.trace)) and not _why_unscorable(query):
                raw = texts.raw_query(query)
                metadata = raw.metadata if raw else query.metadata
                correct, context = _references(metadata, stored=raw is None), contexts.get((run.id, query.id))
                found[run.id][query.id] = Answer(
                    query.id, texts.query(query), call.text or "", correct, context, metadata
                )
    return found


def _contexts(runs: Sequence[Run], texts: Texts, db: Location) -> dict[tuple[str, str], tuple[str, ...]]:
    """By run and query, where every text is known."""
    keys = {run.id: texts.keys(run) for run in runs}
    given = {
        run.id: {form for q in run.queries for id in q.ids for form in (id, keys[run.id].get(id, id))} for run in runs
    }
    corpus = texts.documents(set().union(*given.values()), runs)
    with open_store(db) as store:
        steps = {each.run: each.steps[0] for sweep in sweeps(store) for each in sweep.runs}
    contexts = {}
    for run in runs:
        documents = {id: corpus[id] for id in given[run.id] if id in corpus}
        if (first := steps.get(run.id)) and first.type == "chunk":
            split = Chunk(**first.parameters).chunks
            documents |= {chunk.id: chunk for document in documents.values() for chunk in split(document)}
        widened = 0
        for query in run.queries:
            ids = dict.fromkeys(id if id in documents else keys[run.id].get(id, id) for id in query.ids)
            if all(id in documents for id in ids):
                contexts[run.id, query.id] = tuple(text_of(documents[id]) for id in ids)
                widened += not set(ids).issubset(query.ids)
        if widened:
            texts.warnings.append(
                f"the corpus lacks the chunks behind {counted(widened, 'answer')} of {run.name}, so their whole "
                "documents stand in as context. That can overstate faithfulness."
            )
    return contexts


def _generator(trace: Trace | None) -> Call | None:
    """The call that ended the pipeline, if it is a `generate`."""
    own = [call for call in trace.calls if call.wiring.parent == PIPELINE] if trace else []
    return own[-1] if own and own[-1].kind == "generate" else None


def _require_answers(run: Run) -> None:
    if not any(_generator(query.trace) for query in run.queries):
        failed = all(query.error is not None for query in run.queries)
        cause = "every query failed" if failed else "its pipeline returns a ranking"
        raise InputError(
            f"run {run.name} has no answers to score: {cause}. Answer metrics need a pipeline that ends in a "
            '`generate` stage, or in an @rt.operator("generate").'
        )


def _why_unscorable(query: JudgedQuery) -> str | None:
    """Why the recorded text is not what the user was told. Scoring it would blame the pipeline for the record."""
    call = _generator(query.trace)
    if call is None:
        return "the search did not end in a `generate` operator"
    if call.wiring.shape not in ("text", "stream"):
        return "the generator returned an object, not text"
    if call.text is None:
        return "the answer was not recorded"
    if "unfinished" in call.wiring.flags:
        return "the answer's stream was not read to its end"
    if _cut(call.text, MAX_TEXT):
        return f"the answer was cut to {MAX_TEXT:,} characters"
    return "redaction changed the answer" if _REDACTED.search(call.text) else None


def _references(metadata: Mapping[str, Any], *, stored: bool) -> tuple[str, ...]:
    """There are none if the store's copy of one was redacted or cut."""
    value = next((metadata[name] for name in REFERENCE_FIELDS if metadata.get(name) not in (None, "")), ())
    value = value.get("text", ()) if isinstance(value, Mapping) else value
    listed = value if isinstance(value, list | tuple) else [value]
    texts = tuple(str(each) for each in listed if isinstance(each, str | int | float) and str(each).strip())
    return () if stored and any(_REDACTED.search(text) or _cut(text, MAX_VALUE) for text in texts) else texts


def _cut(text: str, limit: int) -> bool:
    return len(text) == limit and text.endswith("…")


def _lacking(metric: AnswerMetric, answer: Answer) -> str | None:
    has = {"query": answer.query is not None, "references": answer.references, "context": answer.context is not None}
    return next((_LACKING[need] for need in metric.needs if not has[need]), None)


def _computed(metric: AnswerMetric, answer: Answer) -> Outcome:
    assert metric.function is not None
    if why := _lacking(metric, answer):
        return why
    try:
        value = metric.function(answer)
        score = None if value is None else float(value)
    except Exception as error:
        raise InputError(f"{metric.name} failed on query {answer.query_id}: {type(error).__name__}: {error}") from error
    if score is not None and not 0 <= score <= 1:
        raise InputError(
            f"{metric.name} gave {score:g} for query {answer.query_id}. Return 0 to 1, or None to skip it."
        )
    return "the function returned None" if score is None else score


def _judged(metric: AnswerMetric, answer: Answer, found: Grades) -> Outcome:
    if why := _lacking(metric, answer):
        return why
    prompt = metric.prompt(answer)
    if (grade := found.by_prompt[prompt]) is None:
        return "the judge's call failed" if prompt in found.errors else "the judge's reply held no clear grade"
    return grade / TOP_GRADE


def _run_result(
    run: Run, scored: Mapping[str, Mapping[str, Outcome]], by_model: Mapping[str, str | None]
) -> RunAnswers:
    rows = [
        scored.get(query.id)
        or dict.fromkeys(by_model, 0.0 if query.error is not None else _why_unscorable(query) or "")
        for query in run.queries
    ]
    queries = []
    for query, row in zip(run.queries, rows, strict=True):
        call = _generator(query.trace)
        scores = {name: None if isinstance(outcome, str) else outcome for name, outcome in row.items()}
        queries.append(QueryAnswer(query.id, call.text if call else None, query.error, scores))
    traces = [query.trace for query in run.queries if query.trace and query.error is None]
    usages = [model_usage(trace) for trace in traces]
    tallied = any(usages) and not any(usage.get("uncounted") for usage in usages)
    read, written = (
        fmean(u.get(part, 0) for u in usages) if tallied else None for part in ("input_tokens", "output_tokens")
    )
    cost = math.fsum(search_cost(trace) or 0.0 for trace in traces)
    return RunAnswers(
        run=run.id,
        name=run.name,
        n=len(run.queries),
        failed=sum(query.error is not None for query in run.queries),
        metrics={name: _mean([row[name] for row in rows], judge) for name, judge in by_model.items()},
        input_tokens=read,
        output_tokens=written,
        cost_per_1000=1000 * cost / len(traces) if cost else None,
        queries=tuple(queries),
    )


def _mean(outcomes: Sequence[Outcome], judge: str | None) -> AnswerMetricResult:
    scores = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    reasons = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    total = math.fsum(scores)
    return AnswerMetricResult(
        mean=total / len(scores) if scores else None,
        interval=interval(scores, low=0.0, high=1.0) if scores else None,
        n=len(scores),
        bounds=(total / len(outcomes), (total + reasons.total()) / len(outcomes)),
        unscored=dict(reasons.most_common()),
        model_labelled_by=judge,
    )
