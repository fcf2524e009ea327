"""Recording searches as the production path does, and keeping the traces."""

import dataclasses

import pytest

import ranktrace as rt
from ranktrace import _health, _settings
from ranktrace._capture import context


@pytest.fixture
def traces(monkeypatch):
    """Every trace that is submitted during the test. An error inside ranktrace is raised."""
    submitted = []
    monkeypatch.setattr(_settings, "settings", _settings.Settings("test", submit=submitted.append))
    monkeypatch.setattr(_health, "strict", True)
    monkeypatch.setattr(context, "installed", True)
    context.follow_threads()
    return submitted


def settings(**changes):
    _settings.settings = dataclasses.replace(_settings.settings, **changes)


def hits(*ids):
    return [{"id": identifier, "score": 1 / rank} for rank, identifier in enumerate(ids, 1)]


def lane(name, *ids):
    return rt.operator("retrieve", name=name)(lambda query: hits(*ids))


def calls(trace):
    return {call.name: call for call in trace.calls}


def edges(trace, name=None):
    """How each list that a call got was matched, and to which calls. With no name, the pipeline's result."""
    found = calls(trace)[name].wiring.inputs if name else [trace.root.wiring.result]
    return [(edge.match, *(trace.calls[source].name for source in edge.sources)) for edge in found]


def arguments(trace, name):
    return {argument.name: argument for argument in calls(trace)[name].wiring.arguments}
