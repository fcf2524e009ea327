"""An application of two files and some data, which notes where it is loaded and called."""

import json
from pathlib import Path

from tests.experiments.orchard import write_lines

QUERIES = 32
SHELVES = """
import json
import os
import random
import sys
import time
from pathlib import Path

NOTES = Path({notes!r})
SIZE = json.load(open("size.json"))
NODE = None
if "RAY_RAYLET_PID" in os.environ:
    NODE = sys.modules["ray"].get_runtime_context().get_node_id() if "ray" in sys.modules else "a worker's child"


def note(what, **more):
    if NODE:
        with open(NOTES / "log", "a") as file:
            file.write(json.dumps(dict(what=what, pid=os.getpid(), node=NODE, **more)) + "\\n")


def pause_at(query):
    while NODE and (NOTES / query).exists():
        note("paused")
        time.sleep(0.05)


def crash_at(query):
    if NODE and (NOTES / f"crash {{query}}").exists():
        os._exit(1)


def drifts(query):
    return (NOTES / f"drift {{query}}").exists()


def noise(*key):
    return random.Random(repr(key)).random()


def best(lane, query, k):
    hits = [(f"d{{number}}", noise(lane, query, number)) for number in range(SIZE)]
    return sorted(hits, key=lambda hit: -hit[1])[:k]
"""
SHOP = """
import os

import ranktrace as rt
from ray_shelves import best, crash_at, drifts, noise, note, pause_at

rt.configure("shop", redact=rt.Redaction(patterns=["order-[0-9]+"], id_key="the shop's key"))
files = sorted(os.path.join(root, name)[2:] for root, _, names in os.walk(".") for name in names if "__" not in root)
note("load", folder=os.getcwd(), files=files, keys=[name for name in os.environ if name.startswith("SHOP_")])
print("The shop is open.")


@rt.operator("retrieve")
def words(query, k=8):
    note("search", query=query.split()[0])
    pause_at(query.split()[0])
    crash_at(query.split()[0])
    if query.startswith("q5 "):
        raise LookupError(f"nothing for {query}")
    return best("words", query, k)


@rt.operator("retrieve")
def meanings(query, k=8):
    return best("other" if drifts(query.split()[0]) else "meanings", query, k)


@rt.operator("filter", rule=rt.rules.Predicate())
def three(hits):
    return hits[:3]


fuse = rt.ops.rrf(8, name="fuse")
rerank = rt.ops.rescore(lambda query, hits: [noise(query, hit[0]) for hit in hits], 5, name="rerank")


@rt.pipeline
def search(query):
    return rerank(query, fuse(words(query), meanings(query)))


@rt.pipeline
def careless(query):
    return three(fuse(words(query), meanings(query)))
"""


class Log:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, what):
        file = self.folder / "log"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]


def write(notes):
    notes.mkdir()
    Path("ray_shelves.py").write_text(SHELVES.format(notes=str(notes)))
    Path("ray_shop.py").write_text(SHOP)
    Path("size.json").write_text("20")
    queries = [
        {
            "id": f"q{number}",
            "text": f"q{number} order-{number}",
            "relevant_doc_ids": [f"d{number % 20}", f"d{number * 7 % 20}"],
            "metadata": {"parity": number % 2},
        }
        for number in range(QUERIES)
    ]
    write_lines("queries.jsonl", queries)
    return Log(notes)
