"""A sweep never scores old data or old code, nor a stage's nonsense, as if it were the pipeline asked for."""

import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest

from ranktrace_evaluation import InputError
from ranktrace_experiments import BM25, RerankerFactory, RetrieverFactory, RewriterFactory, build_pipeline, sweep
from ranktrace_experiments.stages.base import Retriever
from tests.experiments.orchard import config, orchard, write_lines  # noqa: F401

pytestmark = pytest.mark.usefixtures("orchard")
QUERY = {"id": "q", "text": "plums", "relevant_doc_ids": ["a"]}
ALWAYS = "def make():\n    return lambda query, k: [{!r}]\n"


def found(corpus, stage):
    return [id for id, _ in build_pipeline(["s"], {"s": stage}, corpus=corpus)("plums")]


def recalls(settings):
    return [run.metrics["recall@10"] for run in sweep(settings).runs]


def own(factory):
    stage = {"type": "factory", "factory": factory, "cache": True}
    return {"dataset": {"queries": [QUERY]}, "stages": {"own": stage}, "pipelines": [["own"]]}


@pytest.fixture
def module(monkeypatch):
    """A name that is imported by no other test."""
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield "shop_search"
    sys.modules.pop("shop_search", None)


def test_a_title_that_is_moved_out_of_the_text_is_seen():
    joined, apart = [{"id": "a", "text": "Plums\n\nPrune them"}], [{"id": "a", "title": "Plums", "text": "Prune them"}]
    assert (found(joined, BM25(fields="text")), found(apart, BM25(fields="text"))) == (["a"], [])


def test_datasets_that_differ_only_in_metadata_share_no_result():
    def public(corpus):
        return lambda query, k: [each.id for each in corpus if each.metadata["public"]]

    datasets = [
        {"name": str(flag), "queries": [QUERY], "corpus": [{"id": "a", "text": "plums", "public": flag}]}
        for flag in (True, False)
    ]
    stages = {"own": RetrieverFactory(factory=public)}
    assert recalls({"datasets": datasets, "stages": stages, "pipelines": [["own"]]}) == [1, 0]


def test_each_config_gets_the_module_in_its_own_folder(module):
    for id in "ab":
        Path(id).mkdir()
        Path(id, f"{module}.py").write_text(ALWAYS.format(id))
        Path(id, "s.yaml").write_text(json.dumps(own(f"{module}:make")))
    assert [recalls(f"{id}/s.yaml") for id in "ab"] == [[1], [0]]


def test_code_that_a_notebook_imported_before_an_edit_is_not_cached_as_the_new(module):
    Path(f"{module}.py").write_text(ALWAYS.format("old"))
    sys.path.insert(0, str(Path.cwd()))
    importlib.import_module(module)
    Path(f"{module}.py").write_text(ALWAYS.format("a"))
    assert recalls(own(f"{module}:make")) == [1]


def test_an_edit_within_one_second_is_not_hidden_by_bytecode(module):
    def after(id):
        Path(f"{module}.py").write_text(ALWAYS.format(id))
        os.utime(f"{module}.py", (1e9, 1e9))
        return recalls(own(f"{module}.py:make"))

    assert (after("b"), after("a")) == ([0], [1])


def test_a_factory_in_a_script_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    with pytest.raises(InputError, match="function itself"):
        sweep(own("__main__:make"))


def test_a_factory_that_exits_stops_the_sweep():
    with pytest.raises(InputError, match="could not be loaded: SystemExit: no index"):
        sweep(config([["own"]], own=RetrieverFactory(factory=lambda: sys.exit("no index"))))


@pytest.mark.parametrize("cache", [True, False])
def test_a_rewrite_that_is_no_text_and_a_score_that_is_no_number_fail_the_query(cache):
    stages = {
        "silent": RewriterFactory(factory=lambda: lambda query: None),
        "nan": RerankerFactory(factory=lambda: lambda query, documents: [float("nan")] * len(documents)),
    }
    result = sweep(config([["silent", "a"], ["a", "nan"]], a=BM25(), **stages), cache=cache)
    assert [run.failed for run in result.runs] == [4, 4]
    assert "NoneType" in result.warnings[0] and "NaN" in result.warnings[-1]


def test_a_corpus_whose_ids_look_like_chunks_is_not_chunked_again():
    write_lines("data/corpus.jsonl", [{"id": "plum#chunk1", "text": "plums"}])
    with pytest.raises(InputError, match=r"plum#chunk1.*in chunks already"):
        sweep(config([["a"], ["c", "a"]], a=BM25(), c={"type": "chunk"}))


@pytest.mark.parametrize("library", ["bm25s", "rank-bm25"])
def test_a_field_with_no_words_is_named(library):
    with pytest.raises(InputError, match=r"no document has a word.*`fields: title`"):
        found([("a", "plums")], BM25(fields="title", library=library))


def test_rank_bm25_never_divides_by_zero():
    corpus = [("a", "plums"), ("b", "pears"), ("c", "figs"), ("empty", "")]
    assert found(corpus, BM25(library="rank-bm25", b=1, k=1)) == ["a"]
    with pytest.raises(InputError, match="k1"):
        found(corpus, {"type": "bm25", "library": "rank-bm25", "k1": 0})


def test_only_the_fields_that_a_call_is_given_are_left_out_of_a_stage_s_identity():
    class Deep(Retriever):
        type: Literal["deep"] = "deep"
        depth: int = 1

    context = SimpleNamespace(corpus=SimpleNamespace(hash="c"))
    assert Deep(k=1).identity(context) == Deep(k=2).identity(context) != Deep(depth=2).identity(context)
