import itertools
import json
import random
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace_evaluation import InputError, evaluate, explain
from ranktrace_evaluation.diagnosis.presence import Spellings
from tests.dashboard.conftest import explorer
from tests.evaluation.commands import cli_json
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

RESULTS = {"socks": ["wool-socks", "guide#2"], "tents": ["dome-tent", "sku-0042"]}
CORPUS = [{"id": id, "text": "t"} for id in ("wool-socks", "guide", "dome-tent", "sku-0042", "lantern")]


@rt.operator("retrieve")
def lane(query):
    return RESULTS[query]


def evaluated(**options):
    dataset = [{"id": text, "text": text, "relevant_doc_ids": ids[:1]} for text, ids in RESULTS.items()]
    return evaluate(lambda query: lane(query), dataset=dataset, **options).run


def write_corpus(documents):
    Path("corpus.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    return "corpus.jsonl"


def told(run, doc, **options):
    view = explain(run, "socks", doc=doc, **options).documents[0]
    return view.cause, view.presence.state, [each.id for each in view.presence.near]


@pytest.mark.parametrize(
    ("wanted", "id", "difference"),
    [
        ("Doc-7", "doc-7", "case"),
        ("doc_7", "doc-7", "punctuation"),
        (" 7", "7", "punctuation"),
        ("42", "00042", "zeros"),
        ("42.0", "42", "zeros"),
        ("guide", "guide#3", "chunk"),
        ("guide_chunk_12", "guide", "chunk"),
        ("refunds", "docs/refunds.md", "affix"),
        ("42", "sku-0042", "affix"),
        ("refnuds", "refunds", "typo"),
        ("retrun-polcy", "return-policy", "typo"),
        ("doc-17", "doc-71", "digits"),
        ("doc-1", "doc-1234", None),
        ("7", "doc-3#7", None),
        ("a", "b", None),
        ("refunds", "returns", None),
    ],
)
def test_spellings(wanted, id, difference):
    (spellings := Spellings(wanted)).add([id])
    assert [each.difference for each in spellings.nearest] == [difference] * bool(difference)


def test_every_single_slip_is_found_among_many_ids():
    rng = random.Random(0)
    ids = ["".join(rng.choices("abcdefghijklmnop", k=9)) for _ in range(300)]
    for id, at in itertools.product(ids[:3], range(8)):
        swapped = id[:at] + id[at + 1] + id[at] + id[at + 2 :]
        for slip in {id[:at] + id[at + 1 :], f"{id[:at]}z{id[at:]}", f"{id[:at]}z{id[at + 1 :]}", swapped} - {id}:
            (spellings := Spellings(slip)).add(ids)
            assert [each.id for each in spellings.nearest] == [id]


def test_without_a_corpus_only_what_searches_had_is_known():
    run = evaluated()
    assert told(run, "dome-tent") == ("never_retrieved", "indexed", [])
    assert told(run, "dome-tnet") == ("never_retrieved", "misspelled", ["dome-tent"])
    assert told(run, "guide") == ("never_retrieved", "misspelled", ["guide#2"])
    assert told(run, "sku-0043") == ("never_retrieved", "unknown", ["sku-0042"])
    assert told(run, "lantern") == told(run, "kayak") == ("never_retrieved", "unknown", [])
    assert explain(run, "socks", doc="wool-socks").documents[0].presence is None


@pytest.mark.parametrize("of_run", [False, True])
def test_a_corpus_tells_a_low_rank_from_a_missing_document(of_run):
    given = {"corpus": write_corpus(CORPUS)}
    run, options = (evaluated(**given), {}) if of_run else (evaluated(), given)
    assert told(run, "lantern", **options) == ("never_retrieved", "in_corpus", [])
    assert told(run, "guide", **options) == ("never_retrieved", "in_corpus", ["guide#2"])
    assert told(run, "Lantern", **options) == ("never_retrieved", "misspelled", ["lantern"])
    assert told(run, "kayak", **options) == ("not_in_corpus", "not_in_corpus", [])


def test_a_corpus_that_is_not_the_searchs_shows_nothing():
    run = evaluated(corpus=write_corpus(CORPUS))
    write_corpus(CORPUS[:-1])
    assert told(run, "lantern")[1] == "unknown"
    assert told(run, "lantern", corpus=[{"id": "other", "text": "t"}])[1] == "unknown"
    assert told(run, "manual", corpus=[{"id": "m1", "text": "t", "parent_id": "manual"}])[1] == "in_corpus"
    with pytest.raises(InputError, match="--doc"):
        explain(run, "socks", corpus=CORPUS)


@pytest.mark.usefixtures("fresh_sdk")
def test_a_hash_that_another_search_had_shows_that_the_key_is_right():
    rt.configure(redact=rt.Redaction(id_key="key"))
    run = evaluated()
    assert told(run, "dome-tent")[:2] == ("never_retrieved", "indexed")
    assert told(run, "kayak")[:2] == ("unknown", "unknown")
    assert told(run, "kayak", corpus=CORPUS)[1] == "not_in_corpus"


def test_the_command_and_the_pages_say_the_same():
    run = evaluated(db="store.duckdb")
    result = cli_json("explain", run, "--query", "socks", "--doc", "Dome-Tent", "--db", "store.duckdb")
    presence, path = result["documents"][0]["presence"], f"/traces/{result['trace']}"
    assert presence["sentence"] in result["summary"]
    with explorer("store.duckdb") as client:
        assert client.api(f"{path}/candidate", doc="Dome-Tent")["presence"] == presence
        assert 'data-doc="dome-tent"' in client.get(path, params={"doc": "Dome-Tent"}).text
        assert "dome-tent" in client.get("/document", params={"id": "Dome-Tent", "run": run}).text
