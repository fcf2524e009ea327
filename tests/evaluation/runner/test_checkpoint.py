"""Saved answers are resumed only with the files that gave them."""

import contextlib
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ranktrace_evaluation import InputError, evaluate, fingerprint, report
from ranktrace_evaluation.files import save
from ranktrace_evaluation.fingerprint import fingerprinted
from ranktrace_evaluation.runner.checkpoint import Checkpoint
from ranktrace_replay import Code, replay

QUERIES = [{"id": text, "text": text, "relevant_doc_ids": [text]} for text in "abc"]
APP = """
import json, logging, os, sqlite3
from contextlib import closing
from pathlib import Path
import ranktrace as rt
import resumed_library

Path("../elsewhere/settings.json").read_text()
os.listdir("../elsewhere/pages")
with closing(sqlite3.connect("../elsewhere/index.db")) as index:
    index.execute("SELECT * FROM pages").fetchall()
lane = rt.operator("retrieve", name="lane")(lambda query: [query])

def search(query):
    with open("asked.txt", "a") as file:
        file.write(query)
    Path(f"debug-{query}.json").write_text("{}")
    seen = Path("cache.json")
    seen.write_text(seen.read_text() + query)
    if os.environ.get("STOP") == query:
        raise KeyboardInterrupt
    return lane(query)
"""
FILES = {
    "project/resumed_app.py": APP,
    "project/cache.json": "",
    "project/prompt.txt": "one",
    "project/.env": "K=1",
    "project/vendor/.git": "gitdir: ../.git/modules/vendor",
    "project/vendor/stopwords.txt": "the",
    "elsewhere/resumed_library.py": "K = 1",
    "elsewhere/settings.json": "1",
    "elsewhere/pages/first": "",
    "elsewhere/unread.json": "1",
    "linked/index.bin": "1",
}


def write(name, text="2"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def execute(statement):
    with closing(sqlite3.connect("../elsewhere/index.db")) as index, index:
        index.execute(statement)


@pytest.fixture(autouse=True)
def project(isolated, tmp_path, monkeypatch):
    for name, text in FILES.items():
        write(name, text)
    monkeypatch.chdir("project")
    Path("data").symlink_to("../linked")
    execute("CREATE TABLE pages (id)")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "elsewhere"), *sys.path])
    yield
    for name in ("resumed_app", "resumed_library"):
        sys.modules.pop(name, None)


def run(**options):
    return evaluate("resumed_app:search", dataset=QUERIES, **options)


def interrupt(action=run, at="c"):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("STOP", at)
        action()


def resumed(**options):
    return report(run(resume=True, **options).run).manifest.execution.resumed


def test_each_kind_of_change_is_refused_by_name():
    interrupt()
    inside = ["prompt.txt", ".env", "vendor/stopwords.txt", "data/index.bin", "cache.json"]
    for name in [*inside, "../elsewhere/resumed_library.py", "../elsewhere/settings.json"]:
        before = Path(name).read_text()
        write(name)
        with pytest.raises(InputError, match=Path(name).name):
            run(resume=True)
        Path(name).unlink()
        with pytest.raises(InputError, match=Path(name).name):
            run(resume=True)
        write(name, before)
    for name, named in (("new/local.yaml", "local.yaml"), ("../elsewhere/pages/second", "pages")):
        write(name)
        with pytest.raises(InputError, match=named):
            run(resume=True)
        Path(name).unlink()
    assert resumed() == 2


def test_a_database_that_was_read_counts():
    interrupt()
    execute("INSERT INTO pages VALUES (1)")
    with pytest.raises(InputError, match=r"index\.db"):
        run(resume=True)


def test_the_whole_repository_counts_from_a_folder_in_it():
    write("../.git/HEAD")
    interrupt()
    write("../.git/HEAD", "another commit of the same files")
    write("../elsewhere/unread.json")
    with pytest.raises(InputError, match=r"as \S*unread\.json changed"):
        run(resume=True)


def test_logs_and_outputs_do_not_count_and_a_run_resumes_twice():
    interrupt(at="b")
    for name in ("server.log", "logs/today.txt", ".idea/workspace.xml", "../elsewhere/unread.json"):
        write(name)
    save("report.md", ["a report"])
    interrupt(lambda: run(resume=True))
    with Path("redirected.json").open("w"):
        assert resumed() == 2
    assert Path("asked.txt").read_text() == "ab" + "bc" + "c"


def test_files_past_the_limits_go_by_their_times(monkeypatch):
    monkeypatch.setattr(fingerprint, "_MAX_LISTED", 1)
    interrupt()
    write("vendor/stopwords.txt", "and")
    with pytest.raises(InputError, match="stopwords"):
        run(resume=True)


def test_an_installed_module_counts_in_each_run_of_a_process(tmp_path):
    def install(text):
        write(folder / "new", text)
        (folder / "new").replace(folder / "resumed_library.py")

    sys.path[0] = str(folder := tmp_path / "site-packages")
    install("K = 1")
    for text in ("K = 22", "K = 333"):
        run()
        run()
        interrupt()
        assert resumed() == 2
        interrupt()
        install(text)
        with pytest.raises(InputError, match=r"resumed_library\.py"):
            run(resume=True)


def test_what_a_worker_process_read_counts():
    def stop(done, total):
        if done == 2:
            raise KeyboardInterrupt

    interrupt(lambda: run(timeout=60, progress=stop), at="none")
    write("../elsewhere/settings.json")
    with pytest.raises(InputError, match=r"as \S*settings\.json changed"):
        run(resume=True)


def test_a_killed_run_with_redirected_output_resumes():
    write("resumed_app.py", APP.replace("raise KeyboardInterrupt", "os._exit(9)").replace("    seen.write", "    #"))
    script = f"from ranktrace_evaluation import evaluate; evaluate('resumed_app:search', dataset={QUERIES}"
    with Path("out.txt").open("w") as out:
        environment = os.environ | {"STOP": "c", "PYTHONPATH": sys.path[0]}
        command = [sys.executable, "-uc", f"{script}, progress=print)"]
        assert subprocess.run(command, stdout=out, env=environment, timeout=120).returncode == 9
    assert Path("out.txt").read_text()
    assert resumed() == 2


def test_a_function_that_was_defined_again_is_refused():
    def defined(body):
        exec(f"def search(query):\n    if query == 'c': raise KeyboardInterrupt\n    return {body}", names := {})
        return names["search"]

    interrupt(lambda: evaluate(defined("[query]"), dataset=QUERIES))
    with pytest.raises(InputError, match="code changed"):
        evaluate(defined("[]"), dataset=QUERIES, resume=True)


def test_a_live_replay_is_held_to_the_same_files():
    def live(**options):
        return replay("search", without="lane", live=True, **options).live.resumed

    run()
    interrupt(live)
    write("prompt.txt")
    with pytest.raises(InputError, match=r"prompt\.txt"):
        live()
    write("prompt.txt", "one")
    assert live() == 2
    interrupt(live)
    write("prompt.txt")
    assert live(code=Code(restart=True)) == 0


def test_a_checkpoint_keeps_each_part_s_last_result_until_its_block_completes():
    @contextlib.contextmanager
    def opened(config):
        with (
            fingerprinted(Path.cwd(), None) as files,
            Checkpoint("sweep", "key", {"config": config}, files, resume=True) as checkpoint,
        ):
            yield checkpoint

    with contextlib.suppress(KeyboardInterrupt), opened(1) as checkpoint:
        for part, result in [("a", 1), ("b", 2), ("a", 3), ("b", None)]:
            checkpoint.add(part, result)
        with pytest.raises(InputError, match="sweep is still going"), opened(1):
            pass
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="its config changed"), opened(2):
        pass
    with opened(1) as checkpoint:
        assert checkpoint.earlier == {"a": 3}
    with opened(2) as checkpoint:
        assert checkpoint.earlier == {}
