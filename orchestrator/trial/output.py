"""What a trial prints and warns of, gathered to travel to the driver with its updates."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_printed: list[str] = []  # the process's, since a logging handler outlives the trial that made it


class _Copying:
    """A stream that keeps what it is given. In all else it is the real one, as debuggers need."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        _printed.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class TrialOutput:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._own_warnings: list[str] = []

    @contextmanager
    def captured(self) -> Iterator[None]:
        stdout: Any = _Copying(sys.stdout)
        stderr: Any = _Copying(sys.stderr)
        # `ray submit` turns all warnings off, and a reused worker would not repeat one.
        with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
            warnings.simplefilter("default")
            warnings.showwarning = self._keep_warning
            yield

    def take(self) -> tuple[str, tuple[str, ...]]:
        """The text since the last call, and the warnings in it from Metatrail or a user's file."""
        taken = "".join(_printed), tuple(self._own_warnings)
        _printed.clear()
        self._own_warnings.clear()
        return taken

    def _keep_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        *_: Any,
        **__: Any,
    ) -> None:
        text = f"{filename}:{lineno}: {category.__name__}: {message}\n"
        if text not in self._seen:
            self._seen.add(text)
            _printed.append(text)
            if _warning_module().startswith("metatrail"):  # users' files are named so too
                self._own_warnings.append(str(message))


def _warning_module() -> str:
    """The caller of `warnings.warn`, whichever line its `stacklevel` blames."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "warnings", "_py_warnings"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""
