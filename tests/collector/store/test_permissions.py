"""A store is for its owner alone, unless the user has shared its file or folder on purpose."""

import os
import subprocess
from pathlib import Path

import pytest

from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up, export
from ranktrace_collector.store.interface import Deletion, Retention
from tests.collector.samples import put, search


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    assert os.umask(before) == 0


def modes(root):
    return {path.stat().st_mode & 0o777 for path in Path(root).rglob("*")}


def test_all_that_is_made_is_private(tmp_path):
    (root := tmp_path / "open").mkdir()
    with open_store(root / "traces.duckdb", create=True) as store:
        for change in (store.runs, lambda: store.prune(Retention()), lambda: store.delete(Deletion(documents=("a",)))):
            change()
            put(store, search())
            assert (root / "traces.duckdb.wal").stat().st_size
            assert modes(root) == {0o600, 0o700}
        back_up(store, root / "copies" / "copy.duckdb")
        back_up(store, f"{root}/new/segments/")
        export(store, root / "out")
    assert modes(root) == {0o600, 0o700}


def test_a_folder_of_the_last_release_becomes_private_and_ignored(tmp_path):
    with open_store(tmp_path / "old" / "traces.duckdb", create=True):
        pass
    (folder := (tmp_path / "old").rename(tmp_path / ".ranktrace")).chmod(0o755)
    with open_store(folder / "traces.duckdb"):
        pass
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert b".ranktrace" not in subprocess.check_output(["git", "-C", tmp_path, "status", "--porcelain"])
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("given", "inside"),
    [
        (0o755, {0o600, 0o700}),
        (0o750, {0o640, 0o750}),
        (0o2775, {0o660, 0o770}),
        (0o770, {0o660, 0o770}),
        (0o1777, {0o666, 0o777}),
    ],
)
def test_segments_follow_a_folder_that_is_shared_on_purpose(folder, given, inside):
    os.mkdir(folder)
    os.chmod(folder, given)
    with open_store(folder, create=True) as store:
        put(store, search())
        store.compact()
    assert (modes(folder), os.stat(folder).st_mode & 0o7777) == (inside, given)


def test_what_root_writes_belongs_to_the_store_s_owner(db, folder):
    if os.geteuid():
        pytest.skip("only root can give files away")
    for place in (db.parent, folder):
        os.mkdir(place, 0o770)
        os.chown(place, 1234, 5678)
    for place in (db, folder):
        with open_store(place, create=True) as store:
            put(store, search())
            store.delete(Deletion(documents=("none",)))
    assert {(path.stat().st_uid, path.stat().st_gid) for path in (db, *Path(folder).rglob("*"))} == {(1234, 5678)}
