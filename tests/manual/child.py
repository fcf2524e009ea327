"""One command or script of a page, in a process forked from one that has the slow imports behind it."""

import multiprocessing
import os
import runpy
import sys

import pytest

FORK = multiprocessing.get_context("forkserver")
PRELOADED = """
    pytest typer rich.progress bm25s openai pandas yaml ranktrace_cli.main ranktrace_collector.server
    ranktrace_dashboard.app ranktrace_evaluation ranktrace_replay ranktrace_experiments.demo.tour scipy.stats
    ranktrace_experiments.sweeps.run ranktrace_experiments.tradeoffs
""".split()  # noqa: SIM905
REFUSED = "an example may not reach"


def start(words, folder, env, log, ports, model_url):
    FORK.set_forkserver_preload(PRELOADED)
    log.write_bytes(b"")
    process = FORK.Process(target=_run, args=(words, folder, env, log, ports, model_url))
    process.start()
    return process


def _run(words, folder, env, log, ports, model_url):
    from ranktrace_integrations.language_models import PROVIDERS

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    PROVIDERS.update({name: each._replace(base_url=model_url) for name, each in PROVIDERS.items()})
    sys.addaudithook(lambda event, arguments: guard(event, arguments, ports))
    program, *sys.argv[1:] = words
    if program == "pytest":
        sys.exit(pytest.main())
    if program == "python":
        sys.path.insert(0, str(folder))
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    else:
        runpy.run_module({"ranktrace": "ranktrace_cli"}.get(program, program), run_name="__main__")


def guard(event, arguments, ports):
    """Only the servers that the test started can be reached, and only a free port listened on."""
    if event == "socket.getaddrinfo":
        address = arguments[:2]
    elif event in ("socket.connect", "socket.bind") and isinstance(arguments[1], tuple):
        address = arguments[1][:2]
    else:
        return
    if address[0] not in ("127.0.0.1", "::1") or int(address[1] or 0) not in (0, *ports):
        # Printed too, since the SDK keeps its errors from the application.
        print(REFUSED, address, file=sys.stderr, flush=True)
        raise PermissionError(f"{REFUSED} {address}")
