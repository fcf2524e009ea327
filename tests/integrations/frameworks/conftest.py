import os

os.environ.update(
    HAYSTACK_TELEMETRY_ENABLED="False",
    HAYSTACK_AUTO_TRACE_ENABLED="false",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_TELEMETRY="False",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)

import pytest

from ranktrace import _health
from ranktrace._capture import context
from ranktrace_integrations import dspy, haystack, langchain, llama_index, openai_agents
from tests.sdk.capture_support import traces  # noqa: F401


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    """An error in a hook is raised, and no hook outlives its test."""
    monkeypatch.setattr(_health, "strict", True)
    monkeypatch.setattr(_health, "_warned", set())
    monkeypatch.setattr(context, "installed", context.installed)
    yield
    for integration in (dspy, haystack, langchain, llama_index, openai_agents):
        integration.uninstrument()
