"""What a reader is taken to have: a pipeline, labelled queries, a search service and a language model."""

import json
import shutil
import zlib

from ranktrace_experiments.demo import data, pipeline
from ranktrace_experiments.demo.data import PAGES
from tests.collector.ingest.test_imported_traces import payload
from tests.collector.test_otlp_files import lines
from tests.loopback import completion
from tests.manual.pages import Step
from tests.support import ROOT

QUERIES = 6
APP = """
import ranktrace as rt
from ranktrace_experiments.demo.pipeline import bm25, rerank, titles

fusion = rt.ops.rrf(name="fusion")


@rt.pipeline
def search(query, k=10):
    return rerank(query, fusion(bm25(query), titles(query), k=k))


def old(query):
    return search(query)


def new(query):
    return search(query, k=30)


@rt.operator("generate")
def write(query, hits):
    return hits[0]["text"]


def rag(query):
    return write(query, search(query))
"""
UNTRACED_APP = """
PAGES = {"reset": "reset a password", "rules": "password rules", "refunds": "refunds"}


def keyword_search(query):
    return [{"id": id, "score": len(set(query.split()) & set(text.split()))} for id, text in PAGES.items()]


def rerank(query, hits):
    return sorted(hits, key=lambda hit: -hit["score"])


def search(query):
    return rerank(query, keyword_search(query))
"""


def write_project(folder):
    folder.mkdir()
    (folder / "app.py").write_text(APP)
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    _write_dataset(folder, QUERIES)
    _write_dataset(folder / "data" / "eval", QUERIES)
    shutil.copy(folder / "qrels.tsv", folder / "qrels.txt")
    with (folder / "bm25.run").open("w") as run:
        for query in data.labelled(QUERIES):
            for rank, hit in enumerate(pipeline.bm25(query["text"]), 1):
                print(query["id"], "Q0", hit["id"], rank, hit["score"], "bm25", file=run)


def answer(request):
    """As a search service, and as a language model whose grades are arbitrary."""
    if request.path.endswith("/chat/completions"):
        return completion(str(zlib.crc32(request.prompt.encode()) % 3))
    if "search" in request.body:
        hits = pipeline.bm25(request.body["search"]["text"], request.body["size"])
        return {"hits": {"hits": [{"_source": {"sku": hit["id"]}} for hit in hits]}}
    return [hit["id"] for hit in pipeline.bm25(request.body.get("query", "on call"))]


def _write_dataset(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    labelled = data.labelled(count)
    _write_lines(folder / "corpus.jsonl", ({"id": page.id, "title": page.title, "text": page.body} for page in PAGES))
    _write_lines(
        folder / "queries.jsonl",
        ({"id": q["id"], "text": q["text"], "answer": "Amara", **q["metadata"]} for q in labelled),
    )
    (folder / "qrels.tsv").write_text(
        "".join(f"{q['id']} 0 {id} 1\n" for q in labelled for id in q["relevant_doc_ids"])
    )


def _write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def _enough_queries_to_pass(terminal):
    _write_dataset(terminal.folder / "data" / "eval", 150)


def _untraced_code_and_other_instrumentation_s_spans(terminal):
    shutil.rmtree(terminal.folder / "examples")
    (terminal.folder / "app.py").write_text(UNTRACED_APP)
    (terminal.folder / "traces.jsonl").write_bytes(lines(payload("llamaindex_k5")))
    shutil.rmtree(terminal.folder / ".ranktrace")


def _folder_of_text(terminal):
    for page in PAGES:
        (terminal.folder / "docs" / page.id).parent.mkdir(parents=True, exist_ok=True)
        (terminal.folder / "docs" / f"{page.id}.md").write_text(page.text)
    qrels = (terminal.folder / "qrels.tsv").read_text()
    (terminal.folder / "labels.tsv").write_text(qrels.replace(" 1\n", ".md 1\n"))


def _things_to_delete(terminal):
    terminal.type(Step("ranktrace evaluate app:search --dataset data/eval --name baseline", []))
    terminal.type(Step("ranktrace traces --service demo-wiki --pipeline wiki_search --limit 1", []))


def _service_addresses(terminal):
    terminal.env |= {"COLLECTOR_URL": "http://127.0.0.1:4318", "RETRIEVAL_URL": "http://127.0.0.1:8001"}


ALSO_NEEDS = {
    "docs/collector.md": _things_to_delete,
    "docs/gate.md": _enough_queries_to_pass,
    "docs/integrations.md": _untraced_code_and_other_instrumentation_s_spans,
    "docs/evaluation.md": _folder_of_text,
    "examples/production_service/README.md": _service_addresses,
}
