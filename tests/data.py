"""Fetches the public datasets that some tests read into `.data/`. It is `make data`."""

import json
import shutil
from functools import partial

import bm25s
import httpx
import numpy as np
import Stemmer
from rank_bm25 import BM25Okapi

from ranktrace_evaluation.datasets import load_dataset
from ranktrace_evaluation.datasets.download import download
from tests.support import DATASETS, ROOT

FOLDER = ROOT / ".data"
TREC_EVAL = "https://raw.githubusercontent.com/usnistgov/trec_eval/HEAD/test"
DL_QRELS = "https://trec.nist.gov/data/deep/2019qrels-pass.txt"
HOTPOTQA = "http://curtis.ml.cmu.edu/datasets/hotpot/hotpot_dev_distractor_v1.json"
DEPTH = 50


def fetch(url, path):
    if not path.exists():
        print(f"Fetching {url}")
        response = httpx.get(url, follow_redirects=True, timeout=120).raise_for_status()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(response.content)
    return path


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def write_labels(folder, questions, ids):
    write_lines(
        folder / "queries.jsonl",
        (
            {"_id": q["_id"], "text": q["question"], "metadata": {"answer": q["answer"], "type": q["type"]}}
            for q in questions
        ),
    )
    pairs = [(q["_id"], ids[title]) for q in questions for title in dict(q["supporting_facts"])]
    (folder / "qrels").mkdir(exist_ok=True)
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(f"{q}\t{d}\t1\n" for q, d in pairs))


def scores(questions, documents):
    """For each question, the best of BM25 and of an embedding model, and a cross-encoder's score of all of those."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts, depth = [f"{each['title']} {each['text']}" for each in documents], min(DEPTH, len(documents))
    lexical = bm25s.BM25()
    lexical.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    vectors = encoder.encode(texts, normalize_embeddings=True, show_progress_bar=True)
    for question in questions:
        text = question["question"]
        [places], [values] = lexical.retrieve(bm25s.tokenize(text, show_progress=False), k=depth, show_progress=False)
        cosines = vectors @ encoder.encode(text, normalize_embeddings=True)
        nearest = cosines.argsort()[::-1][:depth]
        either = sorted({*places, *nearest})
        lists = {
            "bm25": (places, values),
            "dense": (nearest, cosines[nearest]),
            "cross_encoder": (either, reranker.predict([(text, texts[place]) for place in either])),
        }
        yield {"query_id": question["_id"]} | {
            name: [[documents[place]["_id"], float(value)] for place, value in zip(*columns, strict=True)]
            for name, columns in lists.items()
        }


def hotpotqa(source, folder):
    """The first 1,000 questions by id over their pooled paragraphs, and the models' scores for 300 of them."""
    questions = sorted(json.loads(source.read_bytes()), key=lambda question: question["_id"])[:1000]
    paragraphs = dict(sorted((title, "".join(text)) for question in questions for title, text in question["context"]))
    ids = {title: f"hp{number:05d}" for number, title in enumerate(paragraphs)}
    documents = [{"_id": ids[title], "title": title, "text": text} for title, text in paragraphs.items()]
    write_lines(folder / "hotpotqa/corpus.jsonl", documents)
    write_labels(folder / "hotpotqa", questions, ids)
    write_labels(folder / "hotpotqa-scores", questions[:300], ids)
    write_lines(folder / "hotpotqa-scores/scores.jsonl", scores(questions[:300], documents))


def scifact_scores(source, folder):
    """For each test query, the best 100 of rank-bm25, of BM25 with stop words and stems, and of an embedding model."""
    from sentence_transformers import SentenceTransformer

    documents = list(map(json.loads, (source / "corpus.jsonl").read_text(encoding="utf-8").splitlines()))
    stemmed = partial(bm25s.tokenize, stemmer=Stemmer.Stemmer("english"), return_ids=False, show_progress=False)
    okapi, lexical = BM25Okapi([each["text"].lower().split() for each in documents]), bm25s.BM25()
    lexical.index(stemmed([f"{each['title']} {each['text']}" for each in documents]), show_progress=False)
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    vectors = encoder.encode([each["text"] for each in documents], normalize_embeddings=True, show_progress_bar=True)

    def best(values):
        return [[documents[at]["_id"], float(values[at])] for at in np.argsort(-values, kind="stable")[:100]]

    rows = (
        {
            "query_id": query.id,
            "okapi": best(okapi.get_scores(query.text.lower().split())),
            "bm25": best(lexical.get_scores(stemmed(query.text)[0])),
            "dense": best(vectors @ encoder.encode(query.text, normalize_embeddings=True)),
        }
        for query in load_dataset(source).queries
    )
    write_lines(folder / "scifact-scores/scores.jsonl", rows)


if __name__ == "__main__":
    shutil.copytree(download("beir/scifact"), FOLDER / "scifact", dirs_exist_ok=True)
    if not (FOLDER / "scifact-scores/scores.jsonl").exists():
        scifact_scores(FOLDER / "scifact", FOLDER)
    for name in DATASETS["trec_eval"]:
        fetch(f"{TREC_EVAL}/{name}", FOLDER / "trec_eval" / name)
    fetch(DL_QRELS, FOLDER / "trec-dl-2019/qrels.dl19-passage.txt")
    if not (FOLDER / "hotpotqa-scores/scores.jsonl").exists():
        hotpotqa(fetch(HOTPOTQA, FOLDER / "hotpot_dev_distractor_v1.json"), FOLDER)
