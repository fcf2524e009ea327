"""Counting work, for tests that a cost grows no faster than its input. Unlike time, a count does not vary."""

import sys


def lines_run(action, within=""):
    """How many lines it runs in the files whose paths have `within`, each turn of a loop counted; and its result."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "line"
        return note if within in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(note)
    try:
        result = action()
    finally:
        sys.settrace(before)
    return count, result
