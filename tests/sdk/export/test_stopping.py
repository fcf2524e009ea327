"""However a process is stopped, its searches are saved, and it ends as it would have without ranktrace."""

import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest

from tests.sdk.delivery_support import collector, dead, eventually, queries, spooled  # noqa: F401

# ruff: noqa: F811

APPLICATION = """
import asyncio, ctypes, faulthandler, multiprocessing, os, signal, sys, threading, time
import ranktrace as rt, ranktrace._export.exporter

ranktrace._export.exporter.LINGER_SECONDS = 600  # So that only the stop can save a search.

@rt.pipeline
def search(query):
    return ["a"]

def work():
    for number in range(20):
        search(str(number))

def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()

def say(text):
    print(text, flush=True)
"""
MADE = sorted(map(str, range(20)))
TERM = -signal.SIGTERM


@pytest.fixture
def start():
    processes = []

    def start(code, **options):
        Path("app.py").write_text(APPLICATION + textwrap.dedent(code))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, "app.py"], **pipes, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def ending(process):
    out, errors = process.communicate(timeout=40)
    assert "Traceback" not in errors, errors
    return process.returncode, out.split()


@pytest.mark.parametrize(
    "code, status, said",
    [
        ("rt.configure(); work(); os.kill(os.getpid(), signal.SIGTERM); say('survived')", TERM, []),
        ("rt.configure(); in_a_thread(work); signal.raise_signal(signal.SIGHUP); say('survived')", -signal.SIGHUP, []),
        ("rt.configure(); work(); signal.signal(2, signal.SIG_DFL); signal.raise_signal(2)", -signal.SIGINT, []),
        ("in_a_thread(rt.configure); work(); os.kill(os.getpid(), signal.SIGTERM)", TERM, []),
        ("rt.configure(); work(); os._exit(7)", 7, []),
        ("rt.configure(); work(); os.execlp('echo', 'echo', 'replaced')", 0, ["replaced"]),
        ("rt.configure(); (child := os.fork()) or (work(), os._exit(0)); os.waitpid(child, 0)", 0, []),
        ("signal.signal(15, signal.SIG_IGN); rt.configure(); work(); signal.raise_signal(15); say('on')", 0, ["on"]),
        ("signal.signal(15, lambda *_: say('mine')); rt.configure(); work(); signal.raise_signal(15)", 0, ["mine"]),
        ("rt.configure(); work(); signal.signal(15, lambda *_: os._exit(9)); signal.raise_signal(15)", 9, []),
        (
            """
            rt.configure(); work()
            say(signal.getsignal(signal.SIGTERM).name)
            previous = signal.signal(signal.SIGTERM, lambda *_: say(previous.name))
            signal.raise_signal(signal.SIGTERM)
            search("0") and signal.signal(signal.SIGTERM, previous)
            signal.raise_signal(signal.SIGTERM)
            """,
            TERM,
            ["SIG_DFL", "SIG_DFL"],
        ),
        (
            """
            async def main():
                loop, stop = asyncio.get_running_loop(), asyncio.Event()
                loop.add_signal_handler(signal.SIGTERM, stop.set)
                rt.configure(); work()
                signal.raise_signal(signal.SIGTERM)
                await stop.wait()
                say("handled")
            asyncio.run(main())
            signal.raise_signal(signal.SIGTERM)
            """,
            TERM,
            ["handled"],
        ),
        (
            """
            rt.configure(); work()
            signal.pthread_sigmask(signal.SIG_BLOCK, {15})
            os.kill(os.getpid(), 15)
            rt.flush()  # Any of its threads that could take the signal has now run.
            say(15 in signal.sigpending())
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {15})
            """,
            TERM,
            ["True"],
        ),
        (
            """
            rt.configure(); work()
            faulthandler.register(signal.SIGHUP, open("stack", "w"))
            if not os.fork():
                signal.raise_signal(signal.SIGHUP)
                os._exit(0)
            say(os.wait()[1]); say("app.py" in open("stack").read())
            """,
            0,
            ["0", "True"],
        ),
        (
            "rt.configure(); work(); faulthandler.register(15, open('tb', 'w'), chain=True); signal.raise_signal(15)",
            TERM,
            [],
        ),
    ],
)
def test_a_stop_loses_nothing_and_changes_nothing(start, code, status, said):
    assert ending(start(code)) == (status, said)
    assert sorted(set(queries(spooled()))) == MADE


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_pool_that_terminates_its_workers(start, collector, method):
    process = start(f"""
        rt.configure(endpoint={collector.url!r})
        if __name__ == "__main__":
            search("0")
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                pool.map(search, map(str, range(1, 20)))
    """)
    assert ending(process) == (0, [])
    assert sorted(queries(collector.accepted)) == MADE


@pytest.mark.parametrize(
    "child, said",
    [
        ("work()", ["0"]),
        ("work(); threading.Timer(0.3, say, ['late']).start()", ["late", "0"]),
        ("work(); os._exit(3)", ["3"]),
    ],
)
def test_a_child_forked_from_a_thread_ends_with_its_last_thread(start, child, said):
    process = start(f"""
        def fork():
            if os.fork():
                return say(os.waitstatus_to_exitcode(os.wait()[1]))
            {child}
        rt.configure(); in_a_thread(fork)
    """)
    assert ending(process) == (0, said)
    assert sorted(queries(spooled())) == MADE


def test_a_child_that_is_terminated_at_once_dies_alone(start):
    process = start("""
        rt.configure(); work()
        for _ in range(20):
            if not (child := os.fork()):
                time.sleep(600)
            os.kill(child, signal.SIGTERM)
            assert os.waitpid(child, 0)[1] == signal.SIGTERM
    """)
    assert ending(process) == (0, [])
    assert sorted(queries(spooled())) == MADE


@pytest.mark.parametrize("library, saved", [("CDLL", MADE), ("PyDLL", [])])
def test_a_main_thread_that_is_stuck_in_c_still_dies(start, library, saved):
    """A call through PyDLL keeps the interpreter lock, so that nothing can be saved."""
    process = start(f"""
        rt.configure(); work()
        libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(256)
        libc.pthread_mutex_lock(mutex)
        libc.system(b"(sleep 0.3; kill %d) &" % os.getpid())
        libc.pthread_mutex_lock(mutex)
    """)
    assert ending(process) == (TERM, [])
    assert sorted(set(queries(spooled()))) == saved


@pytest.mark.parametrize("thread", ["forever()", "in_a_thread(forever)"])
def test_every_search_that_returned_is_saved(start, thread):
    process = start(f"""
        def forever():
            for number in range(10**9):
                search(str(number))
                os.write(1, b"%d\\n" % number)
        rt.configure()
        {thread}
    """)
    returned = [process.stdout.readline().strip() for _ in range(200)]
    process.terminate()
    returned += process.stdout.read().split()
    assert process.wait() == TERM
    assert set(returned) <= set(queries(spooled()))


def test_sigterm_with_a_hung_collector_leaves_the_searches_in_the_outbox(start, collector):
    collector.answer = collector.stall
    process = start(f"rt.configure(endpoint={collector.url!r}, exit_timeout=1.5); work(); signal.raise_signal(15)")
    assert ending(process) == (TERM, [])
    assert sorted(queries(spooled(".ranktrace/outbox"))) == MADE


def test_ctrl_c_quietly_ends_the_wait_at_exit(start, collector):
    collector.answer = collector.stall
    process = start(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rt.configure(endpoint={collector.url!r}, exit_timeout=600); work()
    """)
    eventually(lambda: collector.requests)
    process.send_signal(signal.SIGINT)
    assert ending(process) == (0, [])
    assert sorted(queries(spooled(".ranktrace/outbox"))) == MADE


def test_uvicorn(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"""
            import uvicorn

            def make():
                rt.configure()
                async def app(scope, receive, send):
                    work()
                    await send({{"type": "http.response.start", "status": 200}})
                    await send({{"type": "http.response.body"}})
                return app

            uvicorn.run(make, factory=True, fd={listener.fileno()}, lifespan="off", log_level="error")
        """
        process = start(code, pass_fds=[listener.fileno()])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=30).close()
    process.terminate()
    assert ending(process) == (TERM, [])
    assert sorted(queries(spooled())) == MADE
