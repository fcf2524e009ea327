import json
from pathlib import Path

import pytest

from ranktrace_evaluation import InputError
from ranktrace_experiments import judge, sweep, weigh
from ranktrace_integrations.language_models import LanguageModel
from tests.dashboard.conftest import explorer
from tests.evaluation.commands import cli, cli_json
from tests.loopback import completion

CORPUS = [
    {"id": "good", "text": "wool socks for sale, and truly the best of their kind"},
    {"id": "spam", "text": "socks socks socks"},
    {"id": "other", "text": "tents"},
]
CONFIG = """\
dataset: data
stages: {wide: {type: bm25}, narrow: {type: bm25, k: 1}}
pipelines: [[narrow], [wide]]
metrics: [mrr@10]
"""


@pytest.fixture(autouse=True)
def shop(server):
    server.answer = lambda request: completion("2" if "truly" in request.prompt else "0")
    Path("data").mkdir()
    Path("data/queries.tsv").write_text("q1\tsocks\nq2\tcheap socks\n")
    Path("data/corpus.json").write_text(json.dumps(CORPUS))


def test_sweep_then_judge_then_tradeoffs(server):
    Path("shop.yaml").write_text(CONFIG)
    assert "add `include_unjudged: true`" in cli("sweep", "shop.yaml", code=2).stderr
    Path("shop.yaml").write_text(f"{CONFIG}include_unjudged: true\n")
    swept = cli("sweep", "shop.yaml", "--csv", "table.csv")
    assert "quality is not known" in swept.stdout and "mrr" not in swept.stdout and "choice" not in swept.stdout
    assert "need labels" in swept.stderr and not Path("table.csv").exists()
    assert "ranktrace judge" in cli("tradeoffs", "shop", code=2).stderr
    again = cli_json("sweep", "shop.yaml")
    assert (again["unlabelled"], again["runs"][0]["metrics"], "verdict" in again) == (2, {"judged@10": 0}, False)

    judging = ("--dataset", "data", "--model", "vllm:judge", "--base-url", server.url)
    assert "Name it alone" in cli("judge", "shop", "wide", *judging, code=2).stderr
    step = cli("judge", "shop", *judging).stdout.splitlines()[-1].split()[2:]
    assert step[0] == "tradeoffs" and len(server.seen) == 4
    result = cli_json(*step, "--csv", "table.csv", "--effects-csv", "effects.csv", "--plot", "plot.svg")
    [part] = result["datasets"]
    assert [(each["metrics"]["mrr@10"], each["latency"]) for each in part["pipelines"]] == [
        (0, "carried"),
        (0.5, "carried"),
    ]
    assert (result["metric"], part["choice"], result["model_labelled_by"]) == ("mrr@10", "wide", "vllm:judge")
    assert result["verdict"].startswith("Model-labelled") and "No human label" in part["warnings"][0]
    assert all("vllm:judge" in Path(name).read_text() for name in ("table.csv", "effects.csv"))
    assert "model-labelled mrr@10" in Path("plot.svg").read_text()
    with explorer(Path(".ranktrace/traces.duckdb").absolute()) as client:
        assert "ranktrace judge" in client.get("/sweeps/shop").text
        assert "These scores are model-labelled" in client.get("/sweeps/shop:model-labelled").text


def test_chunks_and_a_few_human_labels(server):
    queries = [{"id": "q1", "text": "socks", "relevant_doc_ids": ["spam"]}, {"id": "q2", "text": "socks now"}]
    config = {
        "dataset": {"queries": queries, "corpus": CORPUS},
        "stages": {"small": {"type": "chunk", "size": 2, "overlap": 0}, "bm25": {"type": "bm25"}},
        "pipelines": [["bm25"], ["small", "bm25"]],
        "include_unjudged": True,
    }
    assert sweep(config).unlabelled == 1
    model = LanguageModel("vllm:judge", base_url=server.url)
    result = judge("sweep", model, corpus=CORPUS, only_unjudged=True, depth=2)
    pipelines = weigh(result.sweep).datasets[0].pipelines
    # Both chunks at the top are of one document, which is judged.
    assert [(each.n, each.metrics["judged@2"]) for each in pipelines] == [(2, 1), (2, 1)]
    with pytest.raises(InputError, match="is for one dataset"):
        sweep({**config, "datasets": ["data"]})
