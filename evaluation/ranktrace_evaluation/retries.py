"""When to try a failed call again."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0


@dataclass
class Retries:
    """The retries of one call, with exponential backoff. Setting `stopped` ends a wait, and the retries with it."""

    most: int
    stopped: threading.Event | None = None
    longest_asked: float = 30.0
    """The longest wait, in seconds, that a service is granted."""
    made: int = 0

    def again(self, asked: float = 0.0) -> bool:
        """After a failure that may pass: wait and return True, or return False at once if no retry is left.

        `asked` is the wait that the service asked for, in seconds.
        """
        if self.made >= self.most:
            return False
        seconds = max(min(_FIRST_WAIT * 2.0**self.made, _LONGEST_WAIT), min(asked, self.longest_asked))
        if self.stopped is None:
            time.sleep(seconds)
        elif self.stopped.wait(seconds):
            return False
        self.made += 1
        return True
