"""The JSON API, against the functions behind the commands and against figures worked out here."""

import json
import re
from collections import Counter

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from ranktrace._errors import InputError
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Selection
from ranktrace_dashboard.api import router
from ranktrace_dashboard.strict_json import plain
from ranktrace_evaluation import compare, evaluate, explain
from ranktrace_replay import replay
from tests.collector.samples import put, search
from tests.dashboard.pipelines import MARKUP
from tests.support import ROOT


def every_query(demo, **wanted):
    pages = demo.api("/runs/demo/queries", **wanted)["pages"]
    return [row for page in range(pages) for row in demo.api("/runs/demo/queries", page=page + 1, **wanted)["items"]]


def test_routes_give_what_the_commands_give(demo):
    example = demo.tour["example"]
    assert [run["name"] for run in demo.api("/runs")["runs"]] == ["demo-widened", "demo"]
    assert demo.api("/runs/demo") == demo.tour["before"]
    assert demo.api("/runs/demo/suggestions") == demo.tour["suggestions"]
    assert demo.api(f"/traces/{example['trace']}") == plain(explain(trace=example["trace"], db=demo.db))
    assert demo.api("/replay", run="demo", set="merge.k=12") == plain(replay("demo", set={"merge.k": 12}, db=demo.db))
    gate = plain(compare("demo", "demo-widened", db=demo.db))
    assert demo.api("/compare", baseline="demo", candidate="demo-widened") == gate


def test_queries_are_paged_sorted_searched_and_filtered(demo):
    rows = every_query(demo)
    scores = [row["metrics"]["ndcg@10"] for row in rows]
    assert len({row["query_id"] for row in rows}) == 100 and scores == sorted(scores)
    assert np.mean(scores) == pytest.approx(demo.tour["before"]["metrics"]["ndcg@10"])
    assert every_query(demo, q="BACKED UP") == [row for row in rows if "backed up" in row["query"]] != []
    by_merge = [miss for row in every_query(demo, operator="merge") for miss in row["missed"]]
    assert Counter(miss["operator"] for miss in by_merge)["merge"] == demo.tour["loser"]["lost"]
    unfound = [row for row in rows if any(miss["cause"] == "never_retrieved" for miss in row["missed"])]
    assert every_query(demo, cause="never_retrieved") == unfound != []


def test_production_figures_are_those_of_the_traces(demo):
    with open_store(demo.db) as store:
        traces = [trace for batch in store.traces(Selection(production=True)) for trace in batch]
    outputs = [{call.name: set(call.output.ids) for call in trace.calls if call.output} for trace in traces]
    result = demo.api("/production")
    times = [trace.root.milliseconds for trace in traces]
    assert result["whole"]["searches"] == result["sampled"] == sum(step["searches"] for step in result["steps"]) == 100
    assert result["whole"]["latency_ms"] == pytest.approx({f"p{n}": np.percentile(times, n) for n in (50, 95, 99)})
    calls = {each["name"]: each for each in result["calls"] if each["start_ms"] is None}
    assert calls["access"]["dropped"] == sum(len(each["merge"] - each["access"]) for each in outputs) > 0
    assert calls["titles"]["delivered"] == sum(len(each["top"] & each["titles"]) for each in outputs)
    alone = [each["top"] - each["bm25"] - each.get("second_hop", set()) for each in outputs]
    assert calls["titles"]["alone"] == sum(map(len, alone)) > 0
    assert demo.api("/searches", show="slowest")["traces"][0]["id"] == traces[np.argmax(times)].id

    document = traces[0].ranking.ids[0]
    met = sum(any(document in ids for ids in each.values()) for each in outputs)
    assert demo.api("/document", id=document)["appearances"]["total"] == met


def test_failed_and_empty_searches_are_listed(odd):
    assert [each["query"] for each in odd.api("/searches", pipeline="patchy", show="failed")["traces"]] == ["crash"]
    assert [each["query"] for each in odd.api("/searches", pipeline="patchy", show="empty")["traces"]] == ["nothing"]
    assert odd.api("/production", pipeline="patchy")["summary"].endswith("1 failed and 1 came back empty.")


def test_a_run_s_judgments_cannot_be_changed(demo):
    answer = demo.post(f"/api/v1/traces/{demo.tour['example']['trace']}/judgments", json={"document": "a", "grade": 1})
    assert answer.status_code == 400 and "judgments are fixed" in answer.json()["message"]


def test_the_reference_lists_every_route(demo):
    page = (ROOT / "docs" / "explorer.md").read_text(encoding="utf-8")
    paths = demo.get("/openapi.json").json()["paths"]
    listed = {(method.lower(), f"/api/v1{path}") for method, path in re.findall(r"\| `([A-Z]+) (/\S+)`", page)}
    assert listed == {(method, path) for path in paths for method in paths[path]}


@pytest.fixture(scope="module")
def schema(odd):
    schema = schemathesis.openapi.from_dict(odd.get("/openapi.json").json())
    schema.config.update(base_url=str(odd.base_url))
    return schema


@pytest.mark.parametrize("route", router.routes, ids=lambda route: route.name)
def test_schemathesis_finds_no_server_error_and_every_answer_fits_the_document(odd, schema, route):
    operation = schema[route.path][min(route.methods)]
    real = {"run": odd.runs[1], "trace": odd.traces["holes"], "baseline": odd.runs[0], "candidate": odd.runs[1]}
    real |= {"id": MARKUP, "pipeline": "patchy", "db": odd.db.name, "service": f"shop{MARKUP}"}
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    modes = [schemathesis.GenerationMode.POSITIVE]
    modes += [schemathesis.GenerationMode.NEGATIVE] if operation.query or operation.body else []

    @settings(max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(strategies.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    def ask(case):
        case.call_and_validate(checks=checks)
        # Again, naming things that exist: made-up names all end at a 404.
        for parameters in filter(None, (case.path_parameters, case.query)):
            parameters.update({name: real[name] for name in real if name in parameters})
        case.call_and_validate(checks=checks)

    ask()


def test_a_judged_query_that_was_redacted_is_not_evaluated_as_it_is(serve, tmp_path):
    server = serve(tmp_path / "live.duckdb")
    with open_store(server.db) as store:
        put(store, trace := search(query="orders of [EMAIL]", query_intact=False))
    server.post(f"/api/v1/traces/{trace.id}/judgments", json={"document": "b", "grade": 1}).raise_for_status()
    exported, path = server.api("/judgments"), tmp_path / "judgments.json"
    path.write_text(json.dumps(exported))
    with pytest.raises(InputError, match="redacted"):
        evaluate(lambda query: ["b"], dataset=path, db=server.db)
    exported["queries"][0] |= {"text": "orders of Ann", "redacted": False}
    path.write_text(json.dumps(exported))
    assert evaluate(lambda query: ["b"], dataset=path, metrics=["mrr@10"], db=server.db).metrics["mrr@10"] == 1
