"""What `plan` makes of ordinary retrieval code."""

from pathlib import Path

import pytest

from ranktrace_cli.integrate.plan import plan
from ranktrace_cli.integrate.probe import Probe
from ranktrace_cli.project import Project

RAG = """
from openai import OpenAI
import faiss

class VectorStore:
    def __init__(self):
        self.index = faiss.IndexFlatIP(3)
    def add_documents(self, docs):
        return len(docs)
    def search(self, query: str, k: int = 5):
        scores, ids = self.index.search(embed_query(query), k)
        return self._to_docs(ids, scores)
    def _to_docs(self, ids, scores):
        return [{"id": i, "score": s} for i, s in zip(ids, scores)]

def embed_query(query): return OpenAI().embeddings.create(input=query).data[0].embedding
def build_prompt(question, docs): return f"{question} {docs}"

class Rag:
    def __init__(self, store):
        self.store = store
    def rewrite_query(self, question): return OpenAI().complete(question).text
    def retrieve(self, question): return self.store.search(question)
    def generate_answer(self, question, docs): return OpenAI().complete(build_prompt(question, docs)).text
    def answer(self, question):
        docs = self.retrieve(self.rewrite_query(question))
        return self.generate_answer(question, docs[:3])

rag = Rag(VectorStore())
"""
FACTORY = """
from flask import Flask, jsonify, request

def bm25_search(q): return es.search(q)["hits"]
def dense_search(q): return qdrant.search(q)
def rrf(*lanes): return sorted(lanes)
def format_results(hits): return [{"id": hit.id} for hit in hits]
def hybrid_search(q):
    lanes = []
    for lane in (bm25_search, dense_search):
        lanes.append(lane(q))
    return rrf(*lanes)

def create_app():
    app = Flask(__name__)
    @app.route("/search")
    def search_route():
        return jsonify(format_results(hybrid_search(request.args["q"])))
    return app

def ndcg(results, labels): return sum(labels[r] for r in results) / 2
def run_queries(queries): return [ndcg(hybrid_search(q), {}) for q in queries]
"""
TWO = """
def _filter_terms(query): return [term for term in query.split() if term]
def _top_k(scores, k): return sorted(scores)[:k]
def bm25(query): return _top_k(index.scores(_filter_terms(query)), 10)
def dense(query): return _top_k(index.near(query), 10)
def rerank(query, docs): return _top_k(model.predict(query, docs), 5)
def quick_search(query): return rerank(query, bm25(query))
def semantic_search_and_rerank(query): return rerank(query, dense(query))
"""
STAGES = """
class KeywordIndex:
    def search(self, query): return db.match(query)
class ScoreThreshold:
    def process(self, query, hits): return [hit for hit in hits if hit.score > 1]
class RecencyBoost:
    def process(self, query, hits): return sorted(hits)

class SearchPipeline:
    def __init__(self):
        self.index = KeywordIndex()
        self.stages = [ScoreThreshold(), RecencyBoost()]
    def run(self, query):
        hits = self.index.search(query)
        for stage in self.stages:
            hits = stage.process(query, hits)
        return hits
"""
HOPS = """
def lexical(query, field): return index.best(query, field)
def bm25(query): return lexical(query, "body")
def titles(query): return catalogue.match(query)
def follow_up(query, hits): return f"{query} {hits[0]}" if hits else query
def second_hop(query): return lexical(query, "links")
def merge(*lanes): return sum(lanes, [])
def search(query):
    first = bm25(query)
    return merge(first, titles(query), second_hop(follow_up(query, first)))
"""
NO_SEARCH = """
def find_user(query): return db.first(query)
def merge_settings(a, b): return {**a, **b}
def profile(query): return find_user(query)
"""
NAMELESS = """
DOCS = {"a": 3.0, "b": 2.0, "c": 1.0, "d": 0.5}
def pieces(s): return s.split()
def alpha(s): return [(name, DOCS[name] + len(pieces(s))) for name in "abc"]
def beta(s):
    yield from ({"id": name, "score": DOCS[name]} for name in "dc")
def gamma(x, y): return x + [(hit["id"], hit["score"]) for hit in y if hit["id"] == "d"]
def delta(x): return [hit for hit in x if hit[0] != "b"]
def epsilon(x): return [(name, 1 / score) for name, score in reversed(x)]
def zeta(x): return x[:2]
def eta(x): return [{"id": name, "score": score} for name, score in x]
def filter_words(query): return [word for word in query.split() if word]
STEPS = {"1": delta, "2": epsilon, "3": zeta}
def go(s):
    filter_words(s)
    x = gamma(alpha(s), list(beta(s)))
    for name in sorted(STEPS):
        x = globals()[STEPS[name].__name__](x)
    return {"words": pieces(s), "found": eta(x)}
"""
UNCLEAR = """
class Row:
    def __init__(self, key): self.key = key
def bm25(query): return [Row("a"), Row("b")]
def polish(query, hits): return list(reversed(hits))
def search(query): return " ".join(row.key for row in polish(query, bm25(query)))
"""


def planned(source, call=None):
    Path("app.py").write_text(source)
    return plan(Project.at("."), call and Probe(call, ("two words",)))


def found(entries):
    return {entry["function"].removeprefix("app.py:"): entry.get("kind") for entry in entries}


@pytest.mark.parametrize(
    ("source", "pipelines", "operators"),
    [
        (
            RAG,
            ["Rag.answer"],
            {"Rag.rewrite_query": "rewrite", "VectorStore.search": "retrieve", "Rag.generate_answer": "generate"},
        ),
        (FACTORY, ["hybrid_search"], {"bm25_search": "retrieve", "dense_search": "retrieve", "rrf": "fuse"}),
        (
            TWO,
            ["quick_search", "semantic_search_and_rerank"],
            {"bm25": "retrieve", "dense": "retrieve", "rerank": "rerank"},
        ),
        (
            STAGES,
            ["SearchPipeline.run"],
            {"KeywordIndex.search": "retrieve", "ScoreThreshold.process": "filter", "RecencyBoost.process": "rerank"},
        ),
        (
            HOPS,
            ["search"],
            {
                "bm25": "retrieve",
                "titles": "retrieve",
                "follow_up": "rewrite",
                "second_hop": "retrieve",
                "merge": "fuse",
            },
        ),
    ],
    ids=["rag", "factory", "two", "stages", "hops"],
)
def test_operators_are_found_and_helpers_are_not(source, pipelines, operators):
    preview = planned(source)
    assert (list(found(preview.pipelines)), found(preview.operators)) == (pipelines, operators)
    assert not preview.unresolved
    assert all(entry["reason"] and entry["confidence"] for entry in preview.operators)


def test_the_folder_may_be_a_package_that_imports_itself_by_name():
    Path("acme/search").mkdir(parents=True)
    Path("acme/search/lanes.py").write_text("def bm25(query): return index.best(query)\n")
    Path("acme/search/api.py").write_text("from acme.search.lanes import bm25\ndef search(query): return bm25(query)\n")
    assert plan(Project.at("acme/search")).files == ("api.py", "lanes.py")


def test_a_program_that_does_not_search_has_no_operators():
    preview = planned(NO_SEARCH)
    assert not preview.operators and not preview.diff and "No pipeline is named" in preview.unresolved[0]


def test_a_watched_call_finds_operators_whose_names_say_nothing():
    assert not planned(NAMELESS).operators
    preview = planned(NAMELESS, "app:go")
    assert found(preview.operators) == {
        "alpha": "retrieve",
        "beta": "retrieve",
        "gamma": "fuse",
        "delta": "filter",
        "epsilon": "rerank",
        "zeta": "select",
    }
    assert [(each["name"], each["candidates"]) for each in preview.pipelines] == [
        ("go", 'lambda result: result["found"]')
    ]


def test_what_is_not_known_is_asked():
    read = dict(question.split(": ", 1) for question in planned(UNCLEAR).unresolved)
    assert list(read) == ["app.py:search", "app.py:polish"] and "Choose its kind" in read["app.py:polish"]
    watched = dict(question.split(": ", 1) for question in planned(UNCLEAR, "app:search").unresolved)
    assert "no ids were found" in watched["app.py:bm25"] and "not a list of candidates" in watched["app.py:search"]


def test_tests_environments_links_and_broken_files_are_passed_over():
    for file in ("tests/fakes.py", "test_app.py", "conftest.py", ".venv/a.py", "py311/lib/a.py", "../elsewhere/a.py"):
        Path("project", file).resolve().parent.mkdir(parents=True, exist_ok=True)
        Path("project", file).write_text(STAGES)
    Path("project/py311/pyvenv.cfg").touch()
    Path("project/linked").symlink_to("../elsewhere")
    Path("project/linked.py").symlink_to("../elsewhere/a.py")
    Path("project/old.py").write_text("print 'hello'")
    Path("project/app.py").write_text(FACTORY)
    preview = plan(Project.at("project"))
    assert preview.files == ("app.py",) and "old.py cannot be read as Python" in preview.notes[0]


def test_a_step_whose_table_has_no_id_stays_in_a_watched_plan():
    pytest.importorskip("pandas")
    source = """
import pandas as pd
def keyword_search(query): return [{"sku": 1, "score": 2.0}, {"sku": 2, "score": 1.0}]
def boost(rows): return pd.DataFrame(rows).sort_values("score")
def search(query): return boost(keyword_search(query))
"""
    preview = planned(source, "app:search")
    assert found(preview.operators) == {"keyword_search": "retrieve", "boost": "rerank"}
    assert any(question.startswith("app.py:boost") and "no ids" in question for question in preview.unresolved)
