"""What is written is private, and whole or absent."""

import os
import stat
from pathlib import Path

import pytest

from ranktrace_evaluation import evaluate
from ranktrace_evaluation.files import save
from tests.evaluation.commands import cli


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_every_export_and_all_state_is_private():
    evaluate(lambda query: ["a"], dataset=[{"text": "salary", "relevant_doc_ids": ["a"]}], name="run")
    cli("baseline", "run", "out/deep/run.baseline")
    cli("compare", "run", "run", "--junit", "out/j.xml", "--markdown", "out/m.md", "--html", "out/h.html", code=3)
    cli("report", "run", "out/run.csv")
    Path("corpus.jsonl").write_text('{"id": "a", "text": "pay"}')
    cli("snapshot", "corpus.jsonl", "--out", "out/snapshot.jsonl")
    assert sum(path.is_file() for path in Path("out").rglob("*")) == 6
    assert [path for folder in ("out", "state") for path in Path(folder).rglob("*") if mode(path) & 0o077] == []


def test_a_failure_half_way_leaves_the_old_file_and_the_draft_was_private():
    def pieces():
        yield "new"
        assert [mode(path) for path in Path().glob(".*")] == [0o600]
        raise KeyboardInterrupt

    Path("report").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        save("report", pieces())
    assert (os.listdir(), Path("report").read_text()) == (["report"], "old")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_replaced_file_keeps_its_permissions_and_links(link):
    Path("report").write_text("old and longer")
    Path("report").chmod(0o640)
    link("report", "latest")
    save("latest", ["new"])
    assert (mode("report"), Path("report").read_text(), Path("latest").samefile("report")) == (0o640, "new", True)


def test_streams_are_added_to(capfd, monkeypatch):
    os.write(1, b"first ")
    save("/dev/stdout", ["second"])
    assert capfd.readouterr().out == "first second"
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        save("pipe", ["piped"])
        assert pipe.read() == "piped"
    Path("summary").write_text("first ")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", os.path.abspath("summary"))
    save("summary", ["second"])
    assert Path("summary").read_text() == "first second"
