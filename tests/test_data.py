import json
from importlib.util import find_spec
from pathlib import Path

from ranktrace_evaluation.datasets import load_dataset
from tests import data
from tests.support import require


def test_hotpotqa_is_built_in_the_layout_that_the_tests_read():
    require(find_spec("sentence_transformers"), "needs the dense extra")
    pages = [["Oslo", ["Oslo is in Norway.", " It has a fjord."]], ["Plum", ["A plum is a fruit."]]]
    question = {"_id": "q", "question": "Which country is Oslo in?", "answer": "Norway", "type": "bridge"}
    facts = [["Oslo", 0], ["Oslo", 1]]
    Path("dev.json").write_text(json.dumps([question | {"context": pages, "supporting_facts": facts}]))
    data.hotpotqa(Path("dev.json"), Path("out"))
    assert [query.id for query in load_dataset("out/hotpotqa").queries] == ["q"]
    assert Path("out/hotpotqa-scores/qrels/test.tsv").read_text().splitlines()[1:] == ["q\thp00000\t1"]
    scores = json.loads(Path("out/hotpotqa-scores/scores.jsonl").read_text())
    assert [max(scores[name], key=lambda hit: hit[1])[0] for name in ("bm25", "dense", "cross_encoder")] == [
        "hp00000"
    ] * 3
