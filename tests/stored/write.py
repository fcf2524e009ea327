"""`python -m tests.stored.write` adds the samples of a new format. Those of a released one are never written again."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ranktrace_collector import open_store
from ranktrace_collector.store.schema import FORMAT
from tests.collector.ingest.test_imported_traces import Application
from tests.stored import app
from tests.stored.reading import HERE, answers
from tests.support import cli, cli_json

TRAFFIC = """
import json, sys
import ranktrace as rt
from app import search

rt.configure("shop", db=sys.argv[1], version="7")
returned = {}
for query in sys.argv[2:]:
    with rt.trace("search", query=query) as trace:
        returned[query] = trace.output(search.__wrapped__(query))
        rt.feedback(rt.trace_id(), returned[query][0][0], grade=2)
print(json.dumps(returned))
"""


def traffic(db, *queries):
    return json.loads(subprocess.check_output([sys.executable, "-c", TRAFFIC, db, *queries]))


def imported(db, query):
    with open_store(db) as store:
        store.ingest(Application().retrieve("doc-1", "doc-2", query=query).body())


def delete(db, query):
    (doomed,) = [
        each["id"] for each in cli_json("traces", "--service", "shop", "--db", db)["traces"] if each["query"] == query
    ]
    cli("delete", "--trace", doomed, "--db", db)


def write_dataset():
    Path("data/qrels").mkdir(parents=True)
    texts = {"queries": app.QUERIES, "corpus": {id: f"{id} answers question {id[-1]}" for id in app.DOCUMENTS}}
    for name, rows in texts.items():
        Path(f"data/{name}.jsonl").write_text(
            "".join(json.dumps({"_id": id, "text": t}) + "\n" for id, t in rows.items())
        )
    judged = "".join(f"{query}\t{document}\t1\n" for query, document in app.RELEVANT.items())
    Path("data/qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    sweep = {"dataset": "data", "stages": {"bm25": {"type": "bm25", "k": 4}}, "pipelines": [["bm25"]]}
    Path("sweep.yaml").write_text(json.dumps(sweep | {"grid": {"bm25.k": [2, 4]}}))


def write(target):
    db = ("--db", "traces.duckdb")
    shutil.copy(app.__file__, "app.py")
    write_dataset()
    cli("evaluate", "app:search", "--dataset", "data", "--name", "main", *db)
    cli("replay", "main", "--without", "vectors", "--live", *db)
    cli("sweep", "sweep.yaml", *db)
    cli("baseline", "main", target / "main.baseline", *db)
    traffic("traces.duckdb", "stored")
    imported("traces.duckdb", "imported")

    # Segments in every state: merged, retired, new, repeated, and with rows that the log removes.
    cli("backup", "segments/", *db)
    traffic("segments", "too old")
    cli("prune", "--max-age", "0s", "--db", "segments")
    traffic("segments", "stored", "deleted")
    imported("segments", "imported")
    cli("compact", "--grace", "0s", "--db", "segments")
    imported("segments", "not yet joined")
    delete("segments", "deleted")
    imported("segments", "staged")

    returned = traffic("spooled", "spooled", "spooled too")
    (target / "spool").mkdir()
    for file in Path("spooled.spool").glob("*.otlp"):
        shutil.copy(file, target / "spool" / file.name)
    (target / "traces.duckdb.gz").write_bytes(gzip.compress(Path("traces.duckdb").read_bytes(), mtime=0))
    for name in ("segments", "data"):
        shutil.copytree(name, target / name)
    expected = {"spool": returned, "file": answers("traces.duckdb"), "segments": answers("segments")}
    (target / "expected.json.gz").write_bytes(gzip.compress(json.dumps(expected, indent=1).encode(), mtime=0))


if __name__ == "__main__":
    (folder := HERE / f"format-{FORMAT}").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(XDG_STATE_HOME=f"{scratch}/state", XDG_CACHE_HOME=f"{scratch}/cache")
        write(folder)
