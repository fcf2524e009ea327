"""One job in a child process. Workers, which use the same process, are in test_attempts.py."""

import os
import time
from functools import partial
from pathlib import Path

import pytest

from ranktrace_evaluation import InputError
from ranktrace_evaluation.runner.process import call_in_process


def test_it_runs_in_the_folder_and_prints_to_stderr(capfd):
    Path("queue.py").write_text("raise SystemExit")
    assert call_in_process(partial(eval, "print('said') or __import__('os').getcwd()"), Path.cwd()) == os.getcwd()
    assert capfd.readouterr() == ("", "said\n")


@pytest.mark.parametrize(
    ("job", "timeout", "says"),
    [
        (partial(int, "x"), 60, "ValueError"),
        (partial(os._exit, 7), 60, "status 7"),
        (partial(time.sleep, 60), 0.2, "after 0.2 s"),
    ],
)
def test_each_way_of_failing_is_named(job, timeout, says):
    with pytest.raises(InputError, match=says):
        call_in_process(job, Path.cwd(), timeout)
