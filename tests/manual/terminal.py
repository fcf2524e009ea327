"""A reader at a terminal, who types a page's commands."""

import os
import re
import subprocess
import time
from pathlib import Path

from tests.manual import child
from tests.manual.pages import Step

COLLECTOR, SERVICE = "127.0.0.1:4318", "127.0.0.1:8000"
_PATIENCE = 300
_SHELL = ("cat", "cp", "curl", "echo", "ls", "mkdir", "rm")
_NEVER_RUN = ("make", "pip", ".")
# These open sockets outside Python, where the guard cannot see them.
_UNGUARDED = re.compile(r"--ray\b|\bray=|--grpc-port|\b(s3|gs)://")


class Terminal:
    """`mock` is the address of the server that stands in for language models and for a search service."""

    def __init__(self, home, mock):
        self.home, self.folder, self.mock = home, home / "project", mock
        self.addresses, self.servers, self.trace = {SERVICE: mock}, {}, "TRACE"
        self.env = {
            **{name: os.environ[name] for name in ("PATH", "LANG", "TMPDIR") if name in os.environ},
            **dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"), "1"),
            **dict.fromkeys(("OPENAI_API_KEY", "ID_KEY", "TOKEN"), "opensesame-opensesame"),
            "HOME": str(home),
            "LANGSMITH_TRACING": "false",
            "HAYSTACK_TELEMETRY_ENABLED": "False",
        }
        (home / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")

    def close(self):
        for address in reversed(list(self.servers)):
            self._stop(address)

    def localised(self, text):
        """With the addresses of the test's own servers in place of those that the page names."""
        assert not _UNGUARDED.search(text), "Ray, gRPC and object stores need a test of their own: mark it `tested:`"
        if COLLECTOR in text and COLLECTOR not in self.servers:
            self.type(Step("ranktrace serve", []))
        text = self._replaced(text)
        for address in re.findall(r"\w://([^/\s'\"]+)", text):
            assert address in self.addresses.values(), f"{child.REFUSED} {address}"
        return text

    def type(self, step):
        # A service sends its traces in the background, so a reader who is too quick has to ask again.
        deadline = time.monotonic() + (30 if set(self.servers) - {COLLECTOR} else 0)
        while problem := self._problem(step):
            assert time.monotonic() < deadline, f"$ {step.line}\n{problem}"
            time.sleep(0.2)

    def edit(self, name, before, after):
        text = (self.folder / name).read_text(encoding="utf-8")
        assert text.count(before) == 1, f"{name} does not have these lines exactly once:\n{before}"
        (self.folder / name).write_text(text.replace(before, after), encoding="utf-8")

    def run(self, words, variables=()):
        """The exit code, and all that was printed."""
        process, log = self._start(words, variables, "log")
        process.join(_PATIENCE)
        process.kill()
        printed = log.read_text(encoding="utf-8")
        assert child.REFUSED not in printed, printed
        return process.exitcode, printed

    def _problem(self, step):
        line = self.localised(re.sub(r"\b(TRACE|[0-9a-f]{32})\b", self.trace, re.sub(r"\s#\s.*", "", step.line)))
        variables, words = Step(line, []).words(self.env)
        code, printed = self._answer(line, variables, words)
        stated = re.search(r"#.*exits with (\d+)", step.line)
        # Each verdict is an answer, but BLOCK means that the example's runs cannot be compared.
        expected = [int(stated[1])] if stated else [0, 1, 3] if words[:2] == ["ranktrace", "compare"] else [0]
        if code not in expected or "Traceback (most recent" in printed:
            return f"exited with {code}:\n{printed}"
        if missing := Step(line, list(map(self._replaced, step.shown))).missing_from(printed):
            return f"did not print `{missing}`:\n{printed}"
        self.trace = [self.trace, *re.findall(r"\b[0-9a-f]{32}\b", printed)][-1]
        return None

    def _answer(self, line, variables, words):
        if not words:
            self.env |= variables
        elif words[0] == "cd":
            self.folder = (self.folder / words[1]).resolve(strict=True)
        elif words[:2] == ["ranktrace", "serve"]:
            return self._serve(COLLECTOR, [*words, "--port", "0"], variables)
        elif words[0] == "uvicorn":
            address = f"127.0.0.1:{words[words.index('--port') + 1]}"
            return self._serve(address, [*words, "--port", "0", "--workers", "1"], variables)
        elif words[0] in ("ranktrace", "python"):
            return self.run(words, variables)
        elif words[0] in _SHELL:
            assert words[0] != "curl" or "://" in line, "give curl a whole URL"
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": _PATIENCE}
            done = subprocess.run(line, shell=True, cwd=self.folder, env=self.env, **options)
            return done.returncode, done.stdout
        else:
            assert words[0] in _NEVER_RUN, f"{words[0]} cannot be run here: mark the block `unrun:`"
        return 0, ""

    def _serve(self, address, words, variables):
        self._stop(address)
        process, log = self.servers[address] = self._start(words, variables, address)
        deadline = time.monotonic() + _PATIENCE
        while process.is_alive() and time.monotonic() < deadline:
            printed = log.read_text(encoding="utf-8")
            if re.search(r"Ctrl-C stops|CTRL\+C to quit|read-only at .*\n.*\n", printed):
                self.addresses[address] = re.search(r"http://(127\.0\.0\.1:\d+)", printed)[1]
                return 0, printed
            time.sleep(0.05)
        return None, log.read_text(encoding="utf-8")

    def _stop(self, address):
        if address in self.servers:
            process, log = self.servers.pop(address)
            process.terminate()
            process.join(30)
            process.kill()
            assert child.REFUSED not in log.read_text(encoding="utf-8")

    def _start(self, words, variables, name):
        env = {key: self._replaced(value) for key, value in (self.env | dict(variables)).items()}
        ports = [int(address.partition(":")[2]) for address in (self.mock, *self.addresses.values())]
        log = Path(self.home, name)
        return child.start(words, self.folder, env, log, ports, f"http://{self.mock}/v1"), log

    def _replaced(self, text):
        return re.sub(r"127\.0\.0\.1:\d+", lambda found: self.addresses.get(found[0], found[0]), text)
