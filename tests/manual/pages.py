"""Reading the manual: its pages, their fenced blocks, and the commands in those."""

import re
import shlex
import string
import textwrap
from typing import NamedTuple

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted((ROOT / "examples").rglob("*.md"))]
_FENCE = re.compile(r"^ *(?P<fence>```+|~~~+)(?P<info>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$", re.S | re.M)


class Step(NamedTuple):
    line: str
    shown: list[str]

    def words(self, env):
        """The variables that the line sets, and its command."""
        words = shlex.split(string.Template(self.line).safe_substitute(env), comments=True)
        words = words[1:] if words[0] == "export" else words
        variables = {}
        while words and re.match(r"\w+=", words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
        return variables, [word.removeprefix(".venv/bin/") for word in words]

    def missing_from(self, printed):
        """The first shown line that was not printed in its turn."""
        printed, at = " ".join(printed.split()), 0
        for line in filter(str.strip, self.shown):
            parts = re.split(r"\.\.\.|\b[0-9a-f]{32}\b", " ".join(line.split()))
            if not (found := re.compile(rf"(?<!\S){'.*?'.join(map(re.escape, parts))}(?!\S)").search(printed, at)):
                return line
            at = found.end()
        return None


class Block(NamedTuple):
    place: str
    language: str
    mark: str
    text: str

    @property
    def runs(self):
        return not re.match(r"(unrun|tested): \S", self.mark)

    @property
    def file(self):
        named = self.language in ("python", "yaml") and re.match(r"# (\S+\.\w+)\n", self.text)
        return named[1] if named else None

    @property
    def edit(self):
        """Of a diff: the file that its first line names, the lines before the change, and the lines after it."""
        first, *lines = self.text.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        return first.removeprefix("# ").strip(), before, after

    @property
    def steps(self):
        text = self.text.replace("\\\n", " ")
        if self.language == "sh":
            return [Step(line, []) for line in text.splitlines() if line.strip() and not line.startswith("#")]
        if self.language == "console":
            before, *steps = re.split(r"^\$ ", text, flags=re.M)
            assert not before, f"{self.place}: output with no command"
            return [Step(line, shown) for line, *shown in map(str.splitlines, steps)]
        return []


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return blocks_in(page.read_text(encoding="utf-8"), name(page))


def blocks_in(text, place):
    return [
        Block(f"{place}:{text.count(chr(10), 0, found.start()) + 1}", language, mark, textwrap.dedent(found["text"]))
        for found in _FENCE.finditer(text)
        for language, _, mark in [found["info"].partition(" ")]
    ]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))
