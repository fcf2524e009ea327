"""A tiny dataset, and factories that log their calls, for the tests of sweeps."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

DOCUMENTS = {
    "apple": ("Apples", "Apple trees are pruned in winter and the apples are picked in autumn."),
    "pear": ("Pears", "A pear ripens after it is picked, so store pears somewhere cool."),
    "plum": ("Plums", "Plum trees are pruned in summer to avoid silver leaf disease."),
    "wasp": ("Pests", "Wasps eat ripe plums and apples that have fallen from the trees."),
    "frost": ("Weather", "A late frost kills the blossom. Cover small trees on cold nights in spring."),
    "cider": ("Cider", "Press the apples, add yeast, and leave the juice to ferment until spring."),
    "bees#1": ("Bees", "Bees pollinate the blossom, and one hive is enough for an acre."),
}
QUERIES = {
    "q1": ("when to prune plum trees", "plum"),
    "q2": ("storing pears", "pear"),
    "q3": ("what pollinates blossom", "bees#1"),
    "q4": ("fermenting juice of apples", "cider"),
}
FACTORIES = """
import os
import time
from pathlib import Path


def log(what):
    with open(Path(__file__).with_name("calls.log"), "a") as file:
        print(what, file=file)


def retriever(corpus, pause=0.0, loading=0.0):
    log("load")
    time.sleep(loading)

    def search(query, k):
        if "ORCHARD_STOP" in os.environ and "blossom" in query:
            raise KeyboardInterrupt
        log("search")
        time.sleep(pause)
        words = set(query.split())
        hits = [{"id": each.id, "score": len(words & set(each.text.split()))} for each in corpus]
        return sorted(hits, key=lambda hit: -hit["score"])[:k]

    return search


def shortest():
    def score(query, documents):
        log("score")
        return [-len(document.text) for document in documents]

    return score


def broken():
    raise RuntimeError("no such index")
"""


@pytest.fixture
def orchard(tmp_path, monkeypatch):
    """The dataset in `data/`, the factories in `mine.py`, and an empty cache."""
    monkeypatch.setenv("HF_HOME", hub_folder())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("data").mkdir()
    write_lines("data/corpus.jsonl", [{"id": id, "title": t, "text": text} for id, (t, text) in DOCUMENTS.items()])
    questions = [{"id": id, "text": text, "relevant_doc_ids": [gold]} for id, (text, gold) in QUERIES.items()]
    write_lines("data/queries.jsonl", questions)
    Path("mine.py").write_text(FACTORIES)


def hub_folder():
    """Where models are, before the cache is moved."""
    return os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface"


def write_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def config(pipelines, *, extra=None, **stages):
    return {"dataset": "data", "stages": stages, "pipelines": pipelines, **(extra or {})}


def mine(name, type="factory", **fields):
    return {"type": type, "factory": f"mine.py:{name}", **fields}


def calls():
    """Those made since it was last asked."""
    log = Path("calls.log")
    made = Counter(log.read_text().split() if log.exists() else ())
    log.unlink(missing_ok=True)
    return made
