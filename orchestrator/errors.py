"""Failures that are the user's to fix, and so are shown in a few lines without a traceback."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(Exception):
    """A config, folder or machine that cannot work. Raised before any training; exit code 2."""


class SweepError(Exception):
    """The sweep could not go on, though what it has stored is intact; exit code 1."""


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise Refusal("Metatrail runs on Linux and macOS, so on Windows install it inside WSL 2.")


def nearest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the likely spelling or, failing that, the choices."""
    choices = sorted(valid)
    close = get_close_matches(wrong.lower(), choices, n=1, cutoff=0.6)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."
