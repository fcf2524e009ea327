import contextlib
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from ranktrace import _settings
from tests.evaluation.ray import project as files


class Running(NamedTuple):
    address: str
    nodes: set[str]


@pytest.fixture(scope="session")
def ray_home():
    """Short, since Ray puts sockets in it. The token keeps Ray from writing one to the home folder."""
    folder = tempfile.mkdtemp(prefix="ray")
    with mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(16)):
        yield Path(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def cluster(ray_home):
    """Two nodes of one CPU each. They share neither the tests' working folder, nor their state or cache."""
    from ray.cluster_utils import Cluster

    own = {"XDG_STATE_HOME": str(ray_home / "state"), "XDG_CACHE_HOME": str(ray_home / "cache")}
    nodes = Cluster()
    try:
        with mock.patch.dict(os.environ, own), contextlib.chdir(ray_home):
            started = [
                nodes.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False) for _ in range(2)
            ]
        yield Running(nodes.address, {node.node_id for node in started})
    finally:
        nodes.shutdown()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An application with labelled queries, in the working folder. Gives the log that each of its processes keeps."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(_settings, "settings", _settings.settings)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    yield files.write(tmp_path / "notes")
    for module in ("ray_shop", "ray_shelves"):
        sys.modules.pop(module, None)
