"""Processes that share a GPU take turns on it, so that each can tell its own time from theirs.

Their kernels would not run side by side anyway. Sharing pays since one process draws its next
batch while another computes.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ALONE_AFTER_SECONDS = 2.0  # without a neighbour's turn; from then on, turns do not wait for the GPU


class Turns:
    def __init__(self) -> None:
        self.seconds_waited = 0.0
        self._file: int | None = None  # locked during a turn, and holds the name of its taker
        self._finish: Callable[[], None] = lambda: None
        self._name, self._shared_until, self._is_ours = os.urandom(8), 0.0, False

    def join(self, card: str, finish: Callable[[], None]) -> None:
        """`finish` waits for this process's work on the card."""
        path = Path(tempfile.gettempdir(), f"metatrail-{os.getuid()}-{card}.lock")
        self._file, self._finish = (
            os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600),
            finish,
        )

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self._file is None or self._is_ours:
            yield
            return
        asked = time.perf_counter()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            self._is_ours, now = True, time.perf_counter()
            self.seconds_waited += now - asked
            if os.pread(self._file, len(self._name), 0) != self._name:
                os.pwrite(self._file, self._name, 0)
                self._shared_until = now + ALONE_AFTER_SECONDS
            yield
            if now < self._shared_until:
                self._finish()
        finally:
            self._is_ours = False
            fcntl.flock(self._file, fcntl.LOCK_UN)


turns = Turns()
