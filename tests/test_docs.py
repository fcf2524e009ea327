"""The manual's examples run, and its links lead somewhere. docs/development.md has the conventions."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from ranktrace_cli.main import COMMANDS
from tests.loopback import server  # noqa: F401
from tests.manual import child, project
from tests.manual.loaders import LOADERS
from tests.manual.pages import PAGES, Step, blocks, blocks_in, name, prose
from tests.manual.parsing import check_command, check_python, flags
from tests.manual.terminal import Terminal
from tests.support import ROOT

RUNNABLE = ("sh", "console", "python", "sql", "diff")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """That of a reader who has run the demo."""
    home = tmp_path_factory.mktemp("home")
    project.write_project(home / "project")
    Terminal(home, "127.0.0.1:0").type(Step("ranktrace demo", []))
    return home


@pytest.fixture
def terminal(home, tmp_path, server):  # noqa: F811
    server.answer = project.answer
    with contextlib.closing(Terminal(shutil.copytree(home, tmp_path / "home"), server.url[7:])) as terminal:
        yield terminal


def check(block, page, env):
    """All that needs no running."""
    for step in block.steps:
        variables, words = step.words(env)
        env |= variables
        if not (block.runs and words[:1] == ["ranktrace"]):
            check_command(words)
    if block.language == "python":
        check_python(block.text)
    if block.mark.startswith("tested: "):
        test = (ROOT / block.mark.split()[1]).read_text(encoding="utf-8")
        assert Path(page).name in test, "the test that it names does not mention the page"
    if not block.runs:
        {"yaml": yaml.safe_load, "json": json.loads}.get(block.language, str)(block.text)
    elif block.language in ("yaml", "json") and block.mark in LOADERS:
        (file := Path(f"block.{block.language}")).write_text(block.text, encoding="utf-8")
        LOADERS[block.mark](file)
    else:
        assert block.language in RUNNABLE and not block.mark, "a block of no known kind: see docs/development.md"


def follow(found, terminal):
    found = [block for block in found if block.runs]
    for block in found:
        if block.file:
            (terminal.folder / block.file).write_text(terminal.localised(block.text), encoding="utf-8")
    for block in found:
        for step in block.steps:
            # The folder is already as the demo leaves it.
            if step.words({})[1] != ["ranktrace", "demo"]:
                terminal.type(step)
        if block.language == "diff":
            terminal.edit(*block.edit)
        if block.language == "sql":
            code, printed = terminal.run(["ranktrace", "sql", block.text])
            assert code == 0, printed
    if script := "\n".join(block.text for block in found if block.language == "python" and not block.file):
        (terminal.folder / "page.py").write_text(terminal.localised(script), encoding="utf-8")
        runner = ["pytest", "-p", "ranktrace_cli.pytest_plugin"] if "def test_" in script else ["python"]
        code, printed = terminal.run([*runner, "page.py"])
        assert code == 0, printed


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
def test_each_block_is_of_a_known_kind_and_parses(page):
    env = {}
    for block in blocks(page):
        try:
            check(block, page, env)
        except Exception as error:
            raise AssertionError(f"{block.place}: {error}") from error


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(b.runs and b.language in RUNNABLE for b in blocks(page))], ids=name
)
def test_a_page_s_examples_run_and_print_what_it_shows(page, terminal):
    if prepare := project.ALSO_NEEDS.get(name(page)):
        prepare(terminal)
    follow(blocks(page), terminal)


@pytest.mark.parametrize(
    ("info", "text", "complaint"),
    [
        ("py", "pass", "no known kind"),
        ("", "anything", "no known kind"),
        ("yaml", "a: 1", "no known kind"),
        ("sh unrun:", "true", "no known kind"),
        ("sh tested: tests/support.py", "true", "does not mention"),
        ("sh unrun: slow", "ranktrace runs --newest", "--newest"),
        ("sh unrun: slow", "pip install 'ranktrace[magic]'", "no such extra"),
        ("python unrun: slow", "rt.ops.magic()", "magic"),
        ("yaml policy", "check: []", "check"),
        ("sh", "ranktrace report nameless", "exited with 2"),
        ("console", "$ echo 30\n3", "did not print"),
        ("console", "$ echo a b\nb\na", "did not print"),
        ("sql", "SELECT colour FROM searches", "colour"),
        ("python", "assert 1 == 2", "AssertionError"),
        ("diff", "# app.py\n-import nothing\n+import os", "does not have"),
    ],
)
def test_a_wrong_example_is_caught(info, text, complaint, terminal):
    [block] = blocks_in(f"```{info}\n{text}\n```\n", "page.md")
    with pytest.raises(Exception, match=complaint):
        check(block, "page.md", {})
        follow([block], terminal)


def test_an_example_cannot_reach_a_server_that_is_not_the_page_s(terminal, server):  # noqa: F811
    terminal.mock, terminal.addresses = "127.0.0.1:0", {}
    for info, text in [
        ("sh", f"curl {server.url}"),
        ("python", f"import socket\nsocket.create_connection(('127.0.0.1', {server.server_port}))"),
    ]:
        with pytest.raises(AssertionError, match=child.REFUSED):
            follow(blocks_in(f"```{info}\n{text}\n```\n", "page.md"), terminal)
    assert server.seen == []


def test_the_commands_and_flags_in_the_prose_exist():
    every, unknown = set().union(*map(flags, COMMANDS)) | {"--version"}, []
    for page in PAGES:
        for code in re.findall(r"`([^`]+)`", prose(page)):
            command = re.match(r"(ranktrace )?([a-z]+)\b", code)
            if command and command[2] in COMMANDS:
                known = flags(command[2])
            elif command and command[1]:
                unknown.append((name(page), code))
                continue
            elif code.startswith("--"):
                known = every
            else:
                continue
            unknown += [(name(page), flag) for flag in re.findall(r"(?<!\S)--[\w-]+", code) if flag not in known]
    assert unknown == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((name(page), link))
    assert broken == []


def test_the_readme_lists_every_page_of_the_manual():
    listed = set(re.findall(r"\]\((docs/[^)#]+)", prose(ROOT / "README.md")))
    assert {name(page) for page in (ROOT / "docs").glob("*.md")} - listed == set()
