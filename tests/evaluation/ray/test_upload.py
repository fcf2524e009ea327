"""What is checked and packed before Ray is started. Nothing here starts it."""

import socket
import sys
import zipfile
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace_evaluation import InputError, evaluate
from ranktrace_evaluation.ray import cluster
from ranktrace_evaluation.ray.pool import ShippedCode
from ranktrace_evaluation.runner.pool import adopted
from ranktrace_experiments import sweep
from ranktrace_replay import replay
from tests.evaluation.commands import cli
from tests.experiments.orchard import config, orchard  # noqa: F401
from tests.loopback import server  # noqa: F401
from tests.replay.toy import lane, record
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

COMMANDS = [
    ("evaluate", "app:search", "--dataset", "data"),
    ("replay", "run", "--without", "lane"),
    ("attribute", "run"),
    ("sweep", "sweep.yaml"),
]


@pytest.fixture(autouse=True)
def ray_stays_off(monkeypatch):
    monkeypatch.setattr(cluster, "_initialise", lambda *arguments: pytest.fail("Ray was about to be started"))


def write(*names, text=""):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def packed(store=None):
    cluster.pack(Path("app").resolve(), store, Path("app.zip"))
    with zipfile.ZipFile("app.zip") as archive:
        return sorted(archive.namelist())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_each_command_first_refuses_a_missing_ray_or_cluster(command, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"there is no Ray cluster at {address}: " in cli(*command, "--ray", address, code=2).stderr
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install "ranktrace[ray]"' in cli(*command, "--ray", "local", code=2).stderr


def test_an_address_of_another_kind_is_refused(server):  # noqa: F811
    own = server.url.split("/")[2]
    said = {own: "something else answers", f"ray://{own}": "neither a ray://", "head": "not 'head'", "": "not ''"}
    for address, expected in said.items():
        assert expected in cli(*COMMANDS[1], "--ray", address, code=2).stderr


@pytest.mark.parametrize(("name", "value"), [("CPUS", "0"), ("CPUS", "1.5"), ("GPUS", "many"), ("ENV", "KEY=hunter2")])
def test_a_bad_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"RANKTRACE_RAY_{name}", value)
    refusal = cli(*COMMANDS[2], "--ray", "local", code=2).stderr
    assert f"RANKTRACE_RAY_{name}" in refusal and "hunter2" not in refusal


def test_what_cannot_be_named_is_not_sent(orchard):  # noqa: F811
    search = lane("lane", lambda query, number: number)
    with pytest.raises(InputError, match="function object is not sent"):
        evaluate(search, dataset="data", ray="local")
    record(search, 2)
    with pytest.raises(InputError, match="function object is not sent"):
        replay("run", without="lane", live=True, ray="local")
    with pytest.raises(InputError, match="own has a stage that is a Python object"):
        sweep(config([["own"]], own={"type": "factory", "factory": lambda: search}), ray="local")
    with pytest.raises(InputError, match="calls nothing"):
        evaluate(trec_run="run.txt", dataset="data", ray="local")
    rt.configure(redact=rt.Redaction(function=lambda text: text))
    with pytest.raises(InputError, match="must redact as this process does"):
        evaluate("app:search", dataset="data", ray="local")


def test_a_redaction_function_that_a_node_lacks_is_bad_input(monkeypatch):
    write("masking.py", text="def mask(text):\n    return text\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        rt.configure(redact=rt.Redaction(function=__import__("masking").mask))
        settings = ShippedCode.of("app:search", Path.cwd()).settings
    monkeypatch.setitem(sys.modules, "masking", None)
    with pytest.raises(InputError, match=r"cannot import Redaction\(function=\.\.\.\).*masking"), adopted(settings):
        pytest.fail("it went on unredacted")


def test_a_path_within_the_project_is_found_wherever_the_project_is():
    code = ShippedCode.of(f"{Path.cwd()}/shop/app.py:search", Path.cwd())
    assert code.load(Path("elsewhere")).targets == ["shop/app.py:search"]


def test_environments_secrets_and_the_store_are_left_out():
    sent = ["app.py", "data/index.bin", "kept.log", "shop/__init__.py", "shop/café.json", "traces_of_tea.py"]
    private = [
        ".env",
        "prod.env",
        "shop/.env",
        ".git/config",
        ".ranktrace/traces.duckdb",
        "tls.pem",
        "other.duckdb.wal",
    ]
    bulky = [".venv/x.py", "env/pyvenv.cfg", "env/lib/x.py", "conda/conda-meta/x", "shop/__pycache__/x.pyc"]
    store = ["traces", "traces.owner", "traces.spool/one"]
    ignored = ["debug.log", "shop/local.py", "notes/plan.md"]
    write(*(f"app/{name}" for name in (*sent, *private, *bulky, *store, *ignored)))
    write("app/.gitignore", text="*.log\n*.bin\n")
    write("app/shop/.gitignore", text="/local.py\n")
    write("app/.rayignore", text="\ufeffnotes/\r\n!kept.log\r\n!index.bin\r\n")
    Path("app/loop").symlink_to(Path("app").resolve())
    assert packed(str(Path("app/traces").resolve())) == sent


def test_an_ignore_file_that_is_not_utf_8_is_refused_and_not_misread():
    write("app/app.py", "app/café.json")
    Path("app/.gitignore").write_text("*.log\ncafé.json\n", encoding="latin-1")
    with pytest.raises(InputError, match=r"\.gitignore, line 2: .*UTF-8"):
        packed()


def test_a_module_that_is_named_like_a_folder_of_segments_is_sent():
    write("app/search.py", "app/search/segment.parquet", "app/search.spool/one")
    assert packed(f"{Path('app/search').resolve()}/") == ["search.py"]


def test_a_folder_past_the_limit_is_refused_with_what_to_leave_out(monkeypatch):
    write("app/app.py", "app/models/weights.bin", "app/zoo.py")
    with open("app/models/weights.bin", "wb") as file:
        file.truncate(cluster.MAX_BYTES + 1)
    with pytest.raises(InputError, match=r"over 100 MB.*such as models, in a \.rayignore"):
        packed()
    write("app/.rayignore", text="models")
    assert packed() == ["app.py", "zoo.py"]
    monkeypatch.setattr(cluster, "MAX_FILES", 1)
    with pytest.raises(InputError, match="over 1 files"):
        packed()
