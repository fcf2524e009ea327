import ranktrace as rt
from ranktrace import _health
from ranktrace_evaluation.diagnosis.graph import build_graph
from tests.evaluation.diagnosis.test_explain import lane, merge, record, reword


def sources(graph, name, doc, **options):
    return [(node.name, rank) for node, rank in graph.sources_of(graph.node(name), doc, **options)]


def test_a_document_s_sources_are_the_nodes_that_handed_it_on():
    def search(query):
        first = lane("first", ["a1", "b1", "a2"])(query)
        return merge(first, lane("second", ["b2", "c1"])(reword(query, first)))

    trace = record(search)
    assert sources(build_graph(trace), "merge", "b1") == [("first", 2)]
    by_parent = build_graph(trace, {id: id[0] for id in ("a1", "a2", "b1", "b2")})
    assert sources(by_parent, "merge", "b") == [("first", 2), ("second", 1)]
    assert sources(by_parent, "reword", "b") == []


def test_a_nested_operator_is_a_source_only_on_request():
    outer = rt.operator("retrieve", name="outer")(lambda query: lane("inner", "ab")(query))
    graph = build_graph(record(outer))
    assert sources(graph, "outer", "b") == []
    assert sources(graph, "outer", "b", nested=True) == [("inner", 2)]


def test_each_unreadable_operator_is_warned_of_and_no_step_is_made_up(caplog, monkeypatch):
    monkeypatch.setattr(_health, "_warned", set())
    first, second = (rt.operator("filter", name=name)(lambda hits: [object()]) for name in ("stock", "brand"))
    graph = build_graph(record(lambda query: second(first(lane("words", "ab")(query)))))
    assert [node.name for node in graph.nodes] == ["words", "stock", "brand"]
    assert "stock returned" in caplog.text and "brand returned" in caplog.text


def test_operators_with_ever_new_names_do_not_flood_the_log(caplog, monkeypatch):
    monkeypatch.setattr(_health, "_warned", set())
    monkeypatch.setattr(_health, "_MOST_WARNINGS", 3)
    for n in range(5):
        record(rt.operator("retrieve", name=f"tenant {n}")(lambda query: [object()]))
    assert len(caplog.records) == len(_health._warned) == 3
