"""Which of a run's tags to write, so that a user's edits stay.

One more tag holds a hash of each value that we last wrote. A tag that no longer has that value is
the user's, and so is any that we never wrote.
"""

import json
from collections.abc import Container

from metatrail.datasets.files.archives import short_hash

WRITTEN = "metatrail.written"


def tag_changes(
    held: dict[str, str] | None,
    wanted: dict[str, str],
    only: bool = False,
    unsure: Container[str] = (),
) -> dict[str, str]:
    """An empty value removes a tag. Unless `only`, so does leaving out one that we wrote.

    `held` is None for a run that has yet to be created. Of a run without our record, the tags
    that are `unsure` count as the user's if they differ from ours.
    """
    if held is None:
        held, written = {}, {}
    elif WRITTEN in held:
        written = json.loads(held[WRITTEN])
    else:
        written = {n: _hash((wanted if n in unsure else held).get(n, "")) for n in wanted}
    changes = {}
    for name, text in (wanted if only else dict.fromkeys(written, "") | wanted).items():
        current = held.get(name, "")
        if current == text or _hash(current) == written.get(name, ""):
            written[name] = _hash(text)
            if current != text:
                changes[name] = text
    record = json.dumps({name: digest for name, digest in sorted(written.items()) if digest})
    return changes if record == held.get(WRITTEN) else changes | {WRITTEN: record}


def _hash(text: str) -> str:
    return text and short_hash(text)[:6]
