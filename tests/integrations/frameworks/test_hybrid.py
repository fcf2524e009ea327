"""What holds for a hybrid-plus-rerank pipeline in each of the three frameworks."""

import asyncio
import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import ranktrace as rt
from ranktrace import _health
from ranktrace_integrations import _framework
from tests.integrations.frameworks.library import (
    QUERIES,
    QUERY,
    answers,
    assert_inferred,
    labels,
    outputs,
    record,
    sources,
)
from tests.sdk.capture_support import calls, settings

FEW = 2


@pytest.fixture(params=["langchain", "llama_index", "haystack"])
def rig(request):
    return importlib.import_module(f"tests.integrations.frameworks.{request.param}_app")


def rebuilt(rig, label, **changes):
    app = rig.App(**changes)
    return [(label, app.ids(app.search(query))) for query in QUERIES[:FEW]]


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
def test_each_operator_is_what_its_component_returned(rig, traces, awaited):
    app = rig.App()
    plain, expected = app.search(QUERY), app.each_component(QUERY)
    assert not traces and len(expected[rig.KEYWORDS]) == len(expected[rig.DENSE]) == 100
    rig.integration.instrument()
    assert (asyncio.run(app.asearch(QUERY)) if awaited else app.search(QUERY)) == plain
    (trace,) = traces
    assert outputs(trace) == expected
    assert sources(trace) == rig.SOURCES | {None: [f"{rig.RERANKER}_cut"]}
    assert (trace.query, trace.ranking.ids, trace.complete) == (QUERY, app.ids(plain), True)


def test_replay_without_a_lane_is_the_pipeline_rebuilt_without_it(rig):
    expected = {lane: rebuilt(rig, "exact", lanes=[other]) for lane, other in lane_pairs(rig)}
    rig.integration.instrument(rules={"acl": rt.rules.Predicate()})
    record(rig.App().search, FEW)
    for lane in expected:
        # What the fusion's cut hid from the reranker has no score yet.
        for offline, truth in zip(answers(lane), expected[lane], strict=True):
            assert offline == truth or offline[0] == "bounded"
        assert answers(lane, live=True) == [("observed", ids) for _, ids in expected[lane]]
        assert answers(lane) == expected[lane]


def lane_pairs(rig):
    return [(rig.KEYWORDS, rig.DENSE), (rig.DENSE, rig.KEYWORDS)]


def test_stock_components_replay_offline_with_no_declarations(rig):
    uncut = {"llama_index": {"similarity_top_k": 200}, "haystack": {"top_k": None}}
    options = {"acl": False, **uncut.get(rig.integration.__name__.rpartition(".")[2], {})}
    without = {lane: rebuilt(rig, "exact", lanes=[other], **options) for lane, other in lane_pairs(rig)}
    longer = rebuilt(rig, "exact", final=30, **options)
    rig.integration.instrument()
    app = rig.App(**options)
    fused = [("exact", [key for key, _ in fusion_of(rig, query)[:10]]) for query in QUERIES[:FEW]]
    record(app.search, FEW)
    assert {lane: answers(lane) for lane in without} == without
    assert answers(set={rig.FINAL: 30}) == longer
    assert answers(rig.RERANKER) == fused


def fusion_of(rig, query):
    return rig.App().each_component(query)[rig.FUSION]


def test_settings_change_live_and_the_application_s_components_do_not(rig):
    expected = rebuilt(rig, "observed", depth=7, final=25), rebuilt(rig, "observed", acl=False)
    rig.integration.instrument()
    app = rig.App()
    before = app.search(QUERY)
    record(app.asearch, FEW)
    assert answers(set={rig.DEPTH: 7, rig.FINAL: 25}, live=True) == expected[0]
    assert answers("acl", live=True) == expected[1]
    assert app.search(QUERY) == before


def test_a_component_of_the_application_s_is_inferred_until_it_is_given_a_rule(rig):
    truths = rebuilt(rig, "inferred", lanes=[rig.DENSE])
    rig.integration.instrument()
    record(rig.App().search, FEW)
    assert_inferred(rig.KEYWORDS, [ids for _, ids in truths], "`acl`")


def test_inside_a_pipeline_it_joins_the_search(rig, traces):
    rig.integration.instrument(rules={"acl": rt.rules.Predicate()}, required=["acl"])
    app, top = rig.App(), rt.ops.top_k(3, name="top")

    @rt.pipeline
    def search(query):
        return top(app.search(query))

    found = search(QUERY)
    (trace,) = traces
    assert (trace.pipeline, trace.ranking.ids) == ("search", app.ids(found))
    assert sources(trace) == rig.SOURCES | {"top": [f"{rig.RERANKER}_cut"], None: ["top"]}
    assert "required" in calls(trace)["acl"].wiring.flags
    record(search, 1)
    assert labels(rig.DENSE) <= {"exact", "bounded"}


def test_searches_at_the_same_time_stay_apart(rig, traces):
    app, queries = rig.App(), QUERIES[:3]
    expected = {query: app.each_component(query) for query in queries}
    rig.integration.instrument()

    async def together():
        await asyncio.gather(*map(app.asearch, queries))

    asyncio.run(together())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(app.search, queries))
    assert sorted(trace.query for trace in traces) == sorted(queries * 2)
    assert all(outputs(trace) == expected[trace.query] for trace in traces)


def test_twice_is_once_and_undoing_restores_every_method(rig, traces):
    app = rig.App()
    rig.integration.instrument()
    rig.integration.instrument()
    app.search(QUERY)
    assert not [call.name for call in traces[0].calls if "#" in call.name]
    hooks = getattr(rig.integration, "INTEGRATION", None) or rig.integration._INTEGRATION
    changed = {place: vars(place[0])[place[1]] for place in hooks._changes}
    rig.integration.uninstrument()
    app.search(QUERY)
    assert len(traces) == 1 and len(changed) >= 4
    for (owner, name), ours in changed.items():
        now = vars(owner).get(name)
        wrapped = getattr(getattr(ours, "__func__", ours), "__wrapped__", None)
        assert now is not ours and (
            name == "__init_subclass__" or getattr(now, "__func__", now) is wrapped or now is wrapped
        )
    rig.integration.instrument()
    app.search(QUERY)
    assert outputs(traces[1]) == outputs(traces[0])


def test_a_search_that_is_sampled_out_leaves_nothing(rig, traces):
    app = rig.App()
    plain, strays = app.search(QUERY), rt.health()["outside_trace"]
    settings(sample_rate=0.0)
    rig.integration.instrument()
    assert (app.search(QUERY), traces, rt.health()["outside_trace"]) == (plain, [], strays)


def test_a_failing_model_raises_its_own_error_once(rig, traces, monkeypatch):
    asked = []

    def broken(query, text):
        asked.append(query)
        raise LookupError("the model is away")

    monkeypatch.setattr(rig, "judge", broken)
    rig.integration.instrument()
    with pytest.raises(Exception, match="the model is away"):
        rig.App().search(QUERY)
    assert len(asked) == 1
    assert [call.name for call in traces[0].calls if call.error] == [rig.RERANKER]


@pytest.mark.parametrize("method", ["operate", "cut"], ids=["before the component", "after it"])
def test_a_failing_hook_leaves_the_application_its_result(rig, traces, monkeypatch, caplog, method):
    app = rig.App()
    plain = app.search(QUERY)
    monkeypatch.setattr(_health, "strict", False)
    monkeypatch.setattr(_framework.Integration, method, lambda *args, **kwargs: {}["renamed"])
    rig.integration.instrument()
    assert app.search(QUERY) == plain
    assert "could not record part of a search (KeyError)" in caplog.text
