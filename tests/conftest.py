import contextlib
import gc
import importlib
import os

import pytest

from tests.isolation import QUIET, only_loopback
from tests.support import require

os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", **QUIET)
# The workers have a core each. More threads for arithmetic would only spin, and in every process that a test starts.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

# It reads its address and cache folder once. Imported first by a test that mocks the hub, it would keep the mock's.
with contextlib.suppress(ImportError):
    importlib.import_module("huggingface_hub.constants")

LONGEST = {"tests/replay/test_properties.py", "tests/replay/test_coverage.py", "tests/test_docs.py"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lives to the end, so the cycle collector need never go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Before any fixture starts a server."""
    if item.get_closest_marker("isolated"):
        require(only_loopback(), "needs a network namespace: python -m tests.isolation pytest -m isolated")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test gets its own folder, its own user state, and no inherited telemetry settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.startswith(("OTEL_", "RANKTRACE_ENDPOINT", "RANKTRACE_OTLP_"))]:
        monkeypatch.delenv(name)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.nodeid.partition("::")[0] not in LONGEST)
