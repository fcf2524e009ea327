"""Labels made by a language model: pool the runs' top results, have it grade them, and store a copy of each run.

A copy is an ordinary run, and the original is left as it was.
"""

from __future__ import annotations

import os
import random
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from statistics import fmean

from ranktrace.internal import Displayable, InputError
from ranktrace_collector import Location, open_store
from ranktrace_evaluation.datasets import ColumnNames, Source
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.formats import counted, listing, some_queries
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Metric, parse_metrics
from ranktrace_evaluation.reports.summary import Evaluation, summarize
from ranktrace_evaluation.runner.provenance import revision
from ranktrace_evaluation.runner.writer import RunWriter
from ranktrace_evaluation.runs import MODEL_LABELLED, JudgedQuery, ModelLabels, Run, read_manifest
from ranktrace_experiments.prompts import TOP_GRADE, Progress, checked, fill, grades, language_model, tagged
from ranktrace_experiments.qrels_file import check_replaceable, write_qrels
from ranktrace_experiments.sweeps.record import Sweep, find_sweep, save_sweep, sweeps
from ranktrace_experiments.texts import Texts, stored_runs, text_of
from ranktrace_integrations.language_models import LanguageModel, Usage

PROMPT = """\
{query}

{document}

How useful is the document to someone who searched for the query?
0: it does not help, even if it is on the same topic
1: it gives a part of what they need
2: it gives what they need
Reply with 0, 1 or 2, and nothing else."""
MAX_DOCUMENT = 16_000
CHECKED = 100
"""With `only_unjudged`, how many of the pairs that people judged are also put to the model."""

Pair = tuple[str, str]
"""A query's id, and a judged id."""


@dataclass(frozen=True)
class Agreement:
    """Agreement on whether a document is relevant, which means a grade above zero."""

    n: int
    """How many pairs of a query and a document both people and the model graded."""
    accuracy: float
    """The share of those that they agree on."""
    kappa: float | None
    """Cohen's kappa. None if people's labels are all relevant or all irrelevant, since it then says nothing."""
    both_relevant: int
    """How many pairs both call relevant."""
    human_only: int
    """How many only people call relevant."""
    model_only: int
    """How many only the model calls relevant."""
    neither: int
    """How many neither calls relevant."""


def agreement(pairs: Iterable[tuple[float, float]]) -> Agreement | None:
    """Each pair is a person's grade and the model's."""
    cells = Counter((human > 0, model > 0) for human, model in pairs)
    if not (n := cells.total()):
        return None
    both, human, model, neither = cells[True, True], cells[True, False], cells[False, True], cells[False, False]
    accuracy, by_human, by_model = (both + neither) / n, (both + human) / n, (both + model) / n
    chance = by_human * by_model + (1 - by_human) * (1 - by_model)
    kappa = (accuracy - chance) / (1 - chance) if 0 < by_human < 1 else None
    return Agreement(n, accuracy, kappa, both, human, model, neither)


def in_words(found: Agreement | None) -> str:
    if found is None:
        return "No human label was there to check it against."
    opening = f"It agrees with {found.both_relevant + found.neither:,} of {counted(found.n, 'human label')}"
    if found.kappa is not None:
        return f"{opening} (kappa {found.kappa:.2f})."
    if found.both_relevant or found.human_only:
        return f"{opening}; those are all of relevant documents, so they cannot show whether it accepts too much."
    return f"{opening}; those are all of irrelevant documents, so they cannot show whether it rejects too much."


@dataclass(frozen=True)
class Label:
    query_id: str
    doc_id: str
    model_grade: int | None
    """The model's grade: 0, 1 or 2. None if it gave no clear one."""
    human_grade: float | None
    """People's grade. None if they did not judge the pair."""


@dataclass(frozen=True)
class LabelledRun:
    run: str
    name: str
    copy_of: str
    """The id of the original run."""
    n: int
    metrics: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    human_metrics: Mapping[str, float]
    """The original's means, over the queries that people judged. Empty if there are none."""


@dataclass(frozen=True)
class Judging(Displayable):
    summary: str
    model_labelled_by: str
    """The model that made the labels, as `PROVIDER:NAME`."""
    depth: int
    """How many results of each run were pooled for a query."""
    only_unjudged: bool
    """Whether the model only filled the gaps in people's judgments."""
    labelled: int
    """How many pairs of a query and a document the model graded."""
    unjudged: int
    """How many more it was to grade, and did not."""
    agreement: Agreement | None
    """How far the model agrees with people. None if they graded no pair in common."""
    runs: tuple[LabelledRun, ...]
    """The model-labelled copy of each run."""
    usage: Usage
    """The model's replies, tokens and cost."""
    labels: tuple[Label, ...]
    """Each pair that the model was asked about."""
    warnings: tuple[str, ...]
    sweep: str | None = None
    """The id of the sweep's model-labelled copy. None unless a sweep was judged."""
    qrels: str | None = None
    """The file that `--save-qrels` wrote. None without that option."""


def judge(
    runs: str | Iterable[str],
    model: str | LanguageModel,
    *,
    dataset: Source | None = None,
    split: str = "test",
    queries: Source | None = None,
    corpus: Source | None = None,
    columns: ColumnNames | None = None,
    depth: int = 10,
    only_unjudged: bool = False,
    prompt: str | None = None,
    metrics: Iterable[str] | None = None,
    save_qrels: str | os.PathLike[str] | None = None,
    concurrency: int = 4,
    db: Location = None,
    progress: Progress | None = None,
) -> Judging:
    """Have a language model label the top `depth` results of the runs, and store a model-labelled copy of each.

    The copies are scored on the model's labels alone; with `only_unjudged`, on people's, with the model's in the gaps.
    `runs` may be one sweep, which then gets a model-labelled copy too. `save_qrels` is a file to write the same
    judgments to, in which each of the model's names it.
    """
    if depth < 1:
        raise InputError(f"--depth is {depth}. Give 1 or more.")
    template = checked(PROMPT if prompt is None else prompt, "query", "document")
    names = [runs] if isinstance(runs, str) else list(runs)
    if swept := _named_sweep(names, db):
        names = [each.run for each in swept.runs]
        if not metrics and parse_metrics(swept.metrics) != parse_metrics(DEFAULT_METRICS):
            metrics = swept.metrics
    usual = [f"{family}@{depth}" for family in ("ndcg", "precision", "mrr")]
    measures = parse_metrics([*parse_metrics(metrics or usual), f"judged@{depth}"])
    if any(metric.family == "temporal_recall" for metric in measures):
        raise InputError(
            "temporal recall needs the ages of judged documents, which a model's labels lack. Leave it out."
        )
    model = language_model(model, concurrency)
    originals, texts = stored_runs(names, db), Texts(dataset, queries, corpus, split, columns)
    keys = {run.id: texts.keys(run) for run in originals}
    pooled = _pools(originals, keys, texts, depth)
    pairs = _chosen(pooled, only_unjudged)
    prompts, warnings = _prompts(pairs, pooled, texts, originals, template)

    human = {query: pool.human for query, pool in pooled.items() if only_unjudged}
    if save_qrels is not None:
        check_replaceable(save_qrels, human)

    found = grades(model, _in_turn(prompts), concurrency, progress)
    labels = [
        Label(query, key, _best([found.by_prompt[each] for each in asked]), pooled[query].human.get(key))
        for (query, key), asked in prompts.items()
    ]
    graded = [(label, label.model_grade) for label in labels if label.model_grade is not None]
    if not graded:
        raise InputError(
            f"no reply of {model.name} held a clear grade, so nothing was stored. Use a stronger model, or another "
            "--prompt: a reply must have 0, 1 or 2 alone on a line."
        )
    agreed = agreement((label.human_grade, grade) for label, grade in graded if label.human_grade is not None)
    scored = _scored(graded, pooled, only_unjudged)
    # A model's name may be a folder, and is stored.
    provider, _, own_name = model.name.partition(":")
    name = f"{provider}:{revision(own_name)}"
    what = "the unjudged among the top" if only_unjudged else "the top"
    summary = f"These scores are model-labelled: {name} judged {what} {depth} of {counted(len(originals), 'run')}."
    summary += f" {in_words(agreed)}"
    ids = tuple(run.id for run in originals)
    for run in originals:
        if all(query.id not in scored for query in run.queries):
            raise InputError(
                f"no query of {run.name} got a label, so nothing was stored. Check --corpus and --queries."
            )
    if save_qrels is not None:
        raw = {query.id: given.id for run in originals for query in run.queries if (given := texts.raw_query(query))}
        warnings += write_qrels(save_qrels, name, scored, human, raw)
    copies = []
    for run in originals:
        made = ModelLabels(name, run.id, ids, depth, only_unjudged, digest(template), summary)
        copy = _store_copy(run, scored, keys[run.id], made, measures, db)
        before = _human_metrics(run, measures)
        copies.append(LabelledRun(copy.run, copy.name, run.id, copy.n, copy.metrics, copy.intervals, before))

    warnings += found.warnings("those documents stay unjudged")
    if left := [query for query in pooled if query not in scored]:
        warnings.append(f"left out {some_queries(left)} that got no label.")
    if any(metric.k is None or metric.k > depth for metric in measures):
        warnings.append(f"a metric looks deeper than the top {depth}, where nothing was judged. Raise --depth.")
    unjudged = len(pairs) - len(graded)
    return Judging(
        summary,
        name,
        depth,
        only_unjudged,
        len(graded),
        unjudged,
        agreed,
        tuple(copies),
        found.usage,
        tuple(labels),
        tuple(warnings),
        _store_sweep_copy(swept, {each.copy_of: each.run for each in copies}, measures, db) if swept else None,
        None if save_qrels is None else str(save_qrels),
    )


@dataclass
class Pool:
    """Of one query."""

    human: Mapping[str, float]
    text: str | None = None
    candidates: dict[str, list[str]] = field(default_factory=dict)
    """By the id that is judged, the candidates that stand for it: itself, or its chunks."""


def _pools(runs: Sequence[Run], keys: Mapping[str, Mapping[str, str]], texts: Texts, depth: int) -> dict[str, Pool]:
    """By query. `keys` holds `Texts.keys` by run."""
    found: dict[str, Pool] = {}
    for run in runs:
        if made := run.manifest.get("model_labels"):
            remedy = f"Judge the run that it copies: {made['copy_of']}"
            remedy = remedy if made["copy_of"] else "Evaluate it with --include-unjudged, and without the model's qrels"
            raise InputError(f"{run.name} is model-labelled already. {remedy}.")
        if any(query.judgments.by_text for query in run.queries):
            raise InputError(
                f"the labels of {run.name} are passages, and a model labels ids. Evaluate the queries without their "
                "passages, with --include-unjudged, and judge that run."
            )
        for query in run.queries:
            pool, text = found.setdefault(query.id, Pool(query.judgments.grades)), texts.query(query)
            pool.text = pool.text or text
            if pool.human != query.judgments.grades or text not in (None, pool.text):
                raise InputError(
                    f"the runs have different judgments or texts for query {query.id}. Judge runs of one dataset."
                )
            for id in [id for id in query.ids if id not in query.judgments.ignored][:depth]:
                chunks = pool.candidates.setdefault(keys[run.id].get(id, id), [])
                if id not in chunks:
                    chunks.append(id)
    return found


def _chosen(pooled: Mapping[str, Pool], only_unjudged: bool) -> list[Pair]:
    pairs = [(query, key) for query, pool in pooled.items() for key in pool.candidates]
    if not pairs:
        raise InputError("these runs returned no document, so there is nothing to judge.")
    if not only_unjudged:
        return pairs
    known = sorted((query, key) for query, key in pairs if key in pooled[query].human)
    if len(known) == len(pairs):
        raise InputError("people have judged every one of these results. Raise --depth, or leave out --only-unjudged.")
    passed_over = set(known).difference(random.Random(0).sample(known, min(CHECKED, len(known))))
    return [pair for pair in pairs if pair not in passed_over]


def _prompts(
    pairs: Sequence[Pair], pooled: Mapping[str, Pool], texts: Texts, runs: Sequence[Run], template: str
) -> tuple[dict[Pair, list[str]], list[str]]:
    """A prompt for each chunk that the corpus has, or else for the whole document; and warnings."""
    wanted = {id for query, key in pairs for id in (key, *pooled[query].candidates[key])}
    documents = {id: text_of(document) for id, document in texts.documents(wanted, runs).items()}
    prompts, textless, absent = {}, [], []
    for query, key in pairs:
        pool = pooled[query]
        ids = [id for id in pool.candidates[key] if id in documents] or [key] * (key in documents)
        if pool.text is None:
            textless.append(query)
        elif not ids:
            absent.append(key)
        else:
            asked = tagged("query", pool.text)
            prompts[query, key] = [
                fill(template, query=asked, document=tagged("document", documents[id][:MAX_DOCUMENT])) for id in ids
            ]
    gaps = []
    if textless:
        some = some_queries(list(dict.fromkeys(textless)))
        gaps.append(f"the text of {some} was redacted or never recorded. Pass --queries.")
    if absent:
        some = counted(len(set(absent)), "returned document")
        gaps.append(f"the corpus has no text for {some} ({listing(absent, 3)}), which cannot be judged.")
    if not prompts:
        raise InputError(" ".join(gaps))
    if long := [id for id, text in documents.items() if len(text) > MAX_DOCUMENT]:
        gaps.append(f"the model saw only the first {MAX_DOCUMENT:,} characters of {counted(len(long), 'document')}.")
    return prompts, [*texts.warnings, *gaps]


def _in_turn(prompts: Mapping[Pair, list[str]]) -> list[str]:
    """Queries take turns, so that one which the service refuses does not look like an outage."""
    by_query: dict[str, list[str]] = {}
    for (query, _), asked in prompts.items():
        by_query.setdefault(query, []).extend(asked)
    return [prompt for turn in zip_longest(*by_query.values()) for prompt in turn if prompt]


def _best(grades: Sequence[int | None]) -> int | None:
    """A document is as good as its best chunk. It is not irrelevant while a chunk is unjudged."""
    best = max(grade or 0 for grade in grades)
    return None if None in grades and not best else best


def _scored(
    graded: Sequence[tuple[Label, int]], pooled: Mapping[str, Pool], only_unjudged: bool
) -> dict[str, dict[str, float]]:
    """The model's grades that count, for each query that can be scored."""
    scale = [0.0, 1.0, float(TOP_GRADE)]
    if only_unjudged and (used := [grade for pool in pooled.values() for grade in pool.human.values() if grade > 0]):
        # On people's scale, or a model's 2 would outweigh their 1.
        scale = [0.0, min(used), max(used)]
    # A query that no run answered scores zero whatever the labels, and leaving it out would flatter them all.
    scored: dict[str, dict[str, float]] = {
        query: {} for query, pool in pooled.items() if not pool.candidates or (only_unjudged and pool.human)
    }
    for label, grade in graded:
        if not only_unjudged or label.human_grade is None:
            scored.setdefault(label.query_id, {})[label.doc_id] = scale[grade]
    return scored


def _human_metrics(run: Run, metrics: Sequence[Metric]) -> dict[str, float]:
    judged = [query for query in run.queries if query.judgments.grades]
    return {str(m): fmean(m.score(query.ids, query.judgments) for query in judged) for m in metrics if judged}


def _store_copy(
    run: Run,
    labels: Mapping[str, Mapping[str, float]],
    keys: Mapping[str, str],
    made: ModelLabels,
    metrics: Sequence[Metric],
    db: Location,
) -> Evaluation:
    """`labels` holds the model's grades for each query that the copy is to have."""
    chunks: dict[str, list[str]] = {}
    for id, key in keys.items():
        chunks.setdefault(key, []).append(id)
    name, original = f"{run.name}:{MODEL_LABELLED}", read_manifest(run.manifest)
    with RunWriter(db) as writer:
        queries = [
            _relabelled(query, labels[query.id], keys, chunks, writer.run, keep_human=made.only_unjudged)
            for query in run.queries
            if query.id in labels
        ]
        manifest = replace(
            original,
            metrics=tuple(map(str, metrics)),
            label_hash=digest([MODEL_LABELLED, {query.id: query.judgments.grades for query in queries}]),
            model_labels=made,
            tags=(*original.tags, MODEL_LABELLED),
            unlabelled=0,
            unjudged=original.unjudged + len(run.queries) - len(queries),
            warnings=tuple(text for text in original.warnings if "ranktrace judge" not in text),
        )
        if not made.only_unjudged:
            manifest = replace(manifest, pending=0, unverified=0)
        result = summarize(Run(writer.run, name, asdict(manifest), tuple(metrics), queries))
        figures = replace(
            manifest,
            n=result.n,
            failed=result.failed,
            stale=result.stale,
            scores=result.metrics,
            latency_ms=result.latency_ms,
            cost_per_1000=result.cost_per_1000,
        )
        for query in queries:
            writer.add(query)
        writer.publish(name, asdict(figures))
    return result


def _relabelled(
    query: JudgedQuery,
    by_model: Mapping[str, float],
    keys: Mapping[str, str],
    chunks: Mapping[str, list[str]],
    run: str,
    *,
    keep_human: bool,
) -> JudgedQuery:
    grades = {**by_model, **(query.judgments.grades if keep_human else {})}
    aliases = {id: key for key in grades for id in chunks.get(key, ())} | {id: keys[id] for id in grades if id in keys}
    trace_id = f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
    return replace(
        query,
        trace=query.trace and query.trace._replace(id=trace_id, run=run),
        judgments=replace(query.judgments, grades=grades, aliases=aliases),
        model_labelled=frozenset(by_model),
        not_in_corpus=query.not_in_corpus if keep_human else (),
        stale=query.stale if keep_human else {},
    )


def _named_sweep(names: Sequence[str], db: Location) -> Sweep | None:
    """The sweep that one of the names stands for. A run of the same name comes first."""
    with open_store(db) as store:
        others = set(names).difference(*((run.id, run.name) for run in store.runs()))
        found = others and others & {key for sweep in sweeps(store) for key in (sweep.id, sweep.name)}
        if not found:
            return None
        sweep = find_sweep(store, min(found))
    if len(set(names)) > 1:
        raise InputError(f"{sweep.name} is a sweep. Name it alone, or name runs.")
    if len({run.dataset for run in sweep.runs}) > 1:
        raise InputError(f"sweep {sweep.name} has several datasets, and a pool is of one. Sweep each with --dataset.")
    return sweep


def _store_sweep_copy(sweep: Sweep, copies: Mapping[str, str], metrics: Sequence[Metric], db: Location) -> str:
    """`copies` holds the id of each run's copy. Returns the new sweep's id."""
    runs = tuple(replace(each, run=copies[each.run]) for each in sweep.runs)
    copy = Sweep(secrets.token_hex(6), f"{sweep.name}:{MODEL_LABELLED}", time.time_ns(), tuple(map(str, metrics)), runs)
    with open_store(db) as store:
        save_sweep(store, copy)
    return copy.id
