"""What a watched call returned decides what a function is, whatever it is called."""

from pathlib import Path

import pytest

from ranktrace_cli.integrate.apply import apply
from ranktrace_cli.integrate.plan import plan
from ranktrace_cli.integrate.probe import Probe
from ranktrace_cli.integrate.verify import verify
from ranktrace_cli.project import Project
from tests.cli.integrate.test_classify import found

IMPOSTORS = """
class Clause:
    def __init__(self, word): self.word = word
def dense_vector(query): return [0.25, 0.5, 0.125]
def sparse_vector(query): return {0: 0.3, 2: 0.9, 7: 0.1}
def bm25_tokens(query): return [1, 2, 8]
def keywords(query): return query.split()
def keyword_weights(query): return [(word, 1 / len(word)) for word in query.split()]
def lexical_synonyms(query): return ["pair", "terms"]
def fulltext_clauses(query): return [Clause(word) for word in query.split()]
def search_clauses(query): return [{"op": "match", "text": word} for word in query.split()]
def semantic_sql(query): return {"select": ["id", "score"], "similar": [[query]]}
def all_vectors(name): return [{"id": at, "text": "two"} for at in range(9)]
def one(v, rows): return [(3, 0.91), (1, 0.72), (4, 0.33)]
def two(w): return [(2, 5.5), (5, 3.5), (3, 1.5)]
def three(t): return [(1, 9.5), (6, 4.5), (0, 2.5)]
def join(*x): return sorted({hit[0]: 1 / (at + 3) for lane in x for at, hit in enumerate(lane)}.items(), key=last)
def last(pair): return -pair[1]
def search(query):
    parts = keywords(query), keyword_weights(query), lexical_synonyms(query)
    parsed = fulltext_clauses(query), search_clauses(query), semantic_sql(query)
    return join(one(dense_vector(query), all_vectors("main")), two(sparse_vector(query)), three(bm25_tokens(query)))
"""
BATCHES = """
from multiprocessing.pool import ThreadPool
NAMES = "abcdefgh"
class Backend:
    def many(self, inputs):
        with ThreadPool(1) as pool:
            return pool.map(self.single, inputs)
class Near(Backend):
    def single(self, item): return [(3, 0.91234), (1, 0.72345), (4, 0.33456)]
class Postings(Backend):
    def single(self, item): return [(2, 5.54321), (3, 3.54321)]
class Mixer:
    def __call__(self, both):
        totals = {}
        for name, score in both[0] + both[1]:
            totals[name] = totals.get(name, 0) + score / 3
        return sorted(totals.items(), key=lambda pair: -pair[1])
class Plan:
    def __init__(self, settings): self.__dict__.update(settings)
    def vectors(self, queries): return [[0.5, 0.25] for _ in queries]
    def named(self, batch): return [[(NAMES[row], score) for row, score in hits] for hits in batch]
    def left(self, queries): return self.named(self.near.many(self.vectors(queries)))
    def right(self, queries): return self.named(self.postings.many(queries))
    def graph_search(self, queries): return graph.match(queries)
    def run(self, queries):
        if not queries:
            return self.graph_search(queries)
        return [self.mix(both) for both in zip(self.left(queries), self.right(queries))]
def search(query):
    return Plan({"near": Near(), "postings": Postings(), "mix": Mixer()}).run([query])[0]
"""
SUBCLASSES = """
import threading
class Source:
    def search(self, query, into): into[type(self)] = self.fetch(query)
class Titles(Source):
    def fetch(self, query): return {"a": 3.5, "b": 2.5}
class Bodies(Source):
    def fetch(self, query): return {"y": 0.2, "z": 0.1}
def both(lanes): return dict(sorted((lanes[0] | lanes[1]).items(), key=lambda pair: -pair[1])[:2])
def with_text(ids, scores): return [{"id": id, "score": score, "text": "x"} for id, score in zip(ids, scores)]
def search(query):
    lanes = {}
    for source in Source.__subclasses__():
        thread = threading.Thread(target=source().search, args=(query, lanes))
        thread.start()
        thread.join()
    best = both(list(lanes.values()))
    return with_text(list(best), list(best.values()))
"""
ROWS = """
def bm25(query): return [(7, 2.71828), (4, 1.41421)]
def lookup(query, rows): return [{"id": f"doc-{row}", "score": score} for row, score in rows]
def filter_old(hits): return hits[::-1]
def search(query): return filter_old(lookup(query, bm25(query)))
"""
ANSWER = """
def keywords(query): return ["pair", "terms"]
def alpha(terms): return [("a", 2.0), ("b", 1.0)]
def generate(query, hits): return "an answer"
def search(query): return generate(query, alpha(keywords(query)))
"""
CUT_OFF = """
def bm25(query): return [("a", 2.0), ("b", 1.0)]
def dense(query): return [("x", 0.9), ("y", 0.8)]
def search(query): return (bm25(query) + dense(query))[:2]
"""
WITHOUT_IDS = """
def alpha(query): return [{"id": name, "text": f"on {name}", "score": 1 / at} for at, name in enumerate("abc", 1)]
def semantic_search(query, texts): return [{"corpus_id": 2, "score": 0.98765}, {"corpus_id": 0, "score": 0.12345}]
def hosted(query, hits): return [{"index": 0, "relevance_score": 0.9}, {"index": 1, "relevance_score": 0.1}]
def dense_scores(pairs): return [0.2, 0.7]
def search(query):
    hits = alpha(query)
    hits = [hits[each["corpus_id"]] for each in semantic_search(query, [hit["text"] for hit in hits])]
    hits = [hits[each["index"]] for each in hosted(query, hits)]
    scores = dense_scores([(query, hit["text"]) for hit in hits])
    return [hit for _, hit in sorted(zip(scores, hits), reverse=True)]
"""
PROBE = Probe("app:search", ("two words",))


def planned(source, probe=PROBE):
    Path("app.py").write_text(source)
    return plan(Project.at("."), probe)


@pytest.mark.parametrize(
    ("source", "operators"),
    [
        (IMPOSTORS, {"one": "retrieve", "two": "retrieve", "three": "retrieve", "join": "fuse"}),
        (BATCHES, {"Plan.left": "retrieve", "Plan.right": "retrieve", "Mixer.__call__": "fuse"}),
        (SUBCLASSES, {"Titles.fetch": "retrieve", "Bodies.fetch": "retrieve", "both": "fuse"}),
        (ROWS, {"bm25": "retrieve", "lookup": "expand", "filter_old": "rerank"}),
        (ANSWER, {"alpha": "retrieve", "generate": "generate"}),
        (WITHOUT_IDS, {"alpha": "retrieve", "semantic_search": "rerank", "hosted": "rerank", "dense_scores": "rerank"}),
    ],
    ids=["impostors", "batches", "subclasses", "rows", "answer", "without_ids"],
)
def test_the_operators_are_those_whose_candidates_reach_the_result(source, operators):
    preview = planned(source)
    assert (list(found(preview.pipelines)), found(preview.operators)) == (["search"], operators)
    assert not preview.unresolved


@pytest.mark.parametrize("source", [BATCHES, WITHOUT_IDS], ids=["batches", "without_ids"])
def test_batches_and_answers_by_position_are_connected(source):
    planned(source)
    apply(Project.at("."))
    result = verify(Project.at("."), PROBE)
    assert result.ready, result.problems


def test_a_lane_whose_hits_were_all_cut_is_planned_with_doubt():
    assert {each["name"]: each["confidence"] for each in planned(CUT_OFF).operators} == {"bm25": "high", "dense": "low"}


@pytest.mark.parametrize("source", [IMPOSTORS, ROWS, CUT_OFF], ids=["impostors", "rows", "cut_off"])
def test_nothing_is_certain_without_a_watched_call(source):
    preview = planned(source, None)
    assert preview.operators and "high" not in {each["confidence"] for each in preview.operators + preview.pipelines}


def test_what_makes_a_retrievers_vector_is_no_retriever_even_unwatched():
    source = (
        "def dense_vector(query): return model.run(query)\n"
        "def knn(vector): return index.near(vector)\n"
        "def search(query): return knn(dense_vector(query))\n"
    )
    assert found(planned(source, None).operators) == {"knn": "retrieve"}


def test_what_makes_a_querys_terms_is_no_retriever_even_unwatched():
    source = (
        "def query_cleanup(query): return pipe(query)\n"
        "def postings(query_terms): return [index[term] for term in query_terms]\n"
        "def bm25(query): return score(postings(query_cleanup(query)))\n"
        "def dense(query): return index.near(query)\n"
        "def search(query):\n"
        "    log(postings(query_cleanup(query)))\n"
        "    return bm25(query) + dense(query)\n"
    )
    assert found(planned(source, None).operators) == {"bm25": "retrieve", "dense": "retrieve"}


def test_a_watched_fusion_is_certain_whatever_its_name():
    assert {each["name"]: each["confidence"] for each in planned(BATCHES).operators}["mixer"] == "high"


def test_rows_whose_scores_show_their_documents_are_connected():
    planned(ROWS)
    apply(Project.at("."))
    result = verify(Project.at("."), PROBE)
    assert result.ready and not result.untraced


def test_verify_names_an_operator_that_can_be_followed_only_in_part():
    planned(ROWS.replace("(4, 1.41421)", "(4, 1.41421), (2, 1.41421)"))
    apply(Project.at("."))
    assert [problem.split()[0] for problem in verify(Project.at("."), PROBE).problems] == ["lookup"]


@pytest.mark.parametrize("reply", ["llm(prompt)", '{"answer": llm(prompt)}'])
def test_a_pipeline_that_ends_in_a_prompt_needs_no_question(reply):
    preview = planned(
        'def bm25(query): return [("a", 2.0), ("b", 1.0)]\n'
        'def llm(prompt): return "It is so."\n'
        f"def search(query):\n    prompt = str(bm25(query))\n    return {reply}\n"
    )
    assert not preview.unresolved
    apply(Project.at("."))
    assert verify(Project.at("."), PROBE).ready


def test_verify_names_the_operator_that_changes_the_ids():
    planned(ROWS.replace("(7, 2.71828), (4, 1.41421)", '("seven", 1 / 61), ("four", 1 / 62)'))
    apply(Project.at("."))
    result = verify(Project.at("."), PROBE)
    problems = [problem.partition(",")[0] for problem in result.problems]
    assert problems == ["lookup has candidates that cannot all be followed"]
    assert not result.ready and not result.untraced


def test_rows_that_name_their_documents_are_connected():
    rows = '[{"id": row, "score": row / 3, "parent_id": f"doc-{row}"} for row in (7, 4)]'
    planned(
        f"def bm25(query): return {rows}\n"
        'def lookup(query, rows): return [{"id": row["parent_id"], "score": row["score"]} for row in rows]\n'
        "def search(query): return lookup(query, bm25(query))\n"
    )
    apply(Project.at("."))
    result = verify(Project.at("."), PROBE)
    assert result.ready and [each.name for each in result.operators] == ["bm25", "lookup"]
