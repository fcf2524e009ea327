"""The example notebook, in a real kernel, followed by what docs/explorer.md says of cells and loops."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

TOUR = Path(__file__).parents[2] / "examples" / "notebook" / "tour.ipynb"

AFTERWARDS = [
    # The first run's pipeline has been redefined, and its live replay still runs the one that was evaluated.
    """
again = replay(before.run, set={"fusion.k": 50}, only=["q2"], live=True)
assert (again.labels, again.live.drifted, again.delta) == ({"observed": 1}, 0, 1), again
assert abs(wider.effects[0].after - after.metrics["ndcg@10"]) < 1e-9
""",
    """
lane = rt.operator("retrieve", name="lane")(lambda query: ["a", "b", "c"])
top = rt.ops.top_k(2, name="top")
labelled = [{"id": "q", "text": "a query", "relevant_doc_ids": ["c"]}]

@rt.pipeline
async def small(query):
    return top(lane(query))

await asyncio.sleep(0)
plain = evaluate(small, dataset=labelled)
""",
    # The same name, and the same record, from code that replay must not vouch for.
    """
@rt.pipeline
async def small(query):
    hits = top(lane(query))
    return hits if len(hits) < 3 else []

branching = evaluate(small, dataset=labelled)
assert replay(plain.run, without="top").labels == {"exact": 1}
assert "exact" not in replay(branching.run, without="top").labels
assert replay(branching.run, without="top", live=True).queries[0].ranking == []
""",
    """
lane = rt.operator("retrieve", name="lane")(lambda query: ["c", "b", "a"])
assert replay(plain.run, without="top", live=True).live.drifted == 1
""",
    # A search is described by the code that it ran, however soon before or after it a helper is redefined.
    """
from ranktrace_replay import Traffic

rt.configure("cells", db="cells.duckdb")
traced = rt.pipeline(lambda query: helper(query), name="traced")

def helper(query):
    return top(lane(query))

traced("plain")

def helper(query):
    hits = top(lane(query))
    return hits if len(hits) < 3 else []

traced("branching")
branched = rt.last_search().id
""",
    """
def helper(query):
    return top(lane(query))

answers = replay(Traffic(), without="top", db="cells.duckdb").queries
assert {each.query_id == branched: each.label == "exact" for each in answers} == {False: True, True: False}, answers
""",
    """
rt.configure("loop", db="loop.duckdb")

@rt.pipeline
def sliced(query):
    return top(lane(query))[:limit]

for limit in (3, 2):
    for _ in range(8):
        sliced("a query")
answers = replay(Traffic(), without="top", db="loop.duckdb").queries
assert Counter((each.label, len(each.ranking)) for each in answers) == {("exact", 3): 8, ("exact", 2): 8}, answers
""",
    # Like a client's connection, a stream works only on the loop that opened it.
    """
import socket
from ranktrace_evaluation import on_this_loop

near, far = socket.socketpair()
streams = []

@rt.pipeline
async def connected(query):
    if not streams:
        streams.extend(await asyncio.open_connection(sock=near))
    asyncio.get_running_loop().call_soon(far.send, b"c")
    return [(await streams[0].read(1)).decode()]

assert [evaluate(connected, dataset=labelled, timeout=timeout).failed for timeout in (None, None, 600)] == [0, 0, 0]
""",
    """
near, far = socket.socketpair()
streams = []
assert await connected("a query") == ["c"]
assert (await on_this_loop(evaluate, connected, dataset=labelled, concurrency=2)).metrics["mrr@10"] == 1
assert (await on_this_loop(evaluate, connected, dataset=labelled)).metrics["mrr@10"] == 1
assert any("on_this_loop" in each for each in evaluate(connected, dataset=labelled).warnings)
""",
]


def test_the_tour_shows_every_result_and_cells_can_be_redefined(tmp_path, monkeypatch):
    notebook = nbformat.read(TOUR, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook.cells += map(nbformat.v4.new_code_cell, AFTERWARDS)
    NotebookClient(notebook, timeout=600, startup_timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [each.data for each in outputs if each.output_type == "execute_result"]
    ours = [each for each in shown if each["text/plain"].startswith("<")]
    kinds = [each["text/plain"][1:].partition(":")[0] for each in ours]
    assert (
        " ".join(kinds)
        == "Search Explanation Findings Evaluation Explanation Replay Attribution Suggestions Comparison"
    )
    for kind, each in zip(kinds, ours, strict=True):
        assert len(each["text/plain"]) < 700 and len(each["text/html"]) < 40_000
        assert ('class="flow"' in each["text/html"]) == (kind in ("Search", "Explanation"))
    assert "dropped by fusion" in ours[1]["text/plain"] and "when the query was long" in ours[2]["text/html"]
    assert ours[-1]["text/plain"].startswith("<Comparison: PASS")
