"""`metatrail cache`: what the cache holds, and what of it may be evicted."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from metatrail.datasets.cache import default_cache
from metatrail.datasets.files import inventory
from metatrail.datasets.files.inventory import Entry

SHARDS = {"rows": "decoded images", "thumbnails": "thumbnails"}


def tend_cache(folder: str | None, gigabytes: float | None, clear: bool, console: Console) -> None:
    cache = Path(folder or default_cache()).expanduser().resolve()
    if gigabytes is not None:
        inventory.set_limit(cache, round(gigabytes * 1e9))
    if clear or gigabytes is not None:
        inventory.evict(cache, 0 if clear else inventory.limit(cache))
    print_cache(cache, console)


def print_cache(cache: Path, console: Console) -> None:
    entries, held = inventory.entries(cache), inventory.in_use(cache)
    groups: dict[Path, list[Entry]] = defaultdict(list)
    for each in entries:
        groups[each.path.parent if each.path.suffix == ".arrow" else each.path].append(each)
    table = Table("content", "size", "last used", "in the cache", box=None)
    for path, group in groups.items():
        used_at = f"{datetime.fromtimestamp(group[-1].used_at):%Y-%m-%d %H:%M}"
        cells = (
            content_of(path, len(group)),
            decimal(sum(each.size for each in group)),
            "now" if any(each.path in held for each in group) else used_at,
            str(path.relative_to(cache)),
        )
        table.add_row(*map(Text, cells))
    evictable = sum(each.size for each in entries)
    lines = (
        f"{cache} holds {decimal(evictable)} that can be made again. What was used longest ago is "
        f"evicted beyond {decimal(inventory.limit(cache))}.",
        f"It keeps {decimal(inventory.size_of(cache) - evictable)} more, such as downloads.",
    )
    console.print(*[table] * bool(groups), Text("\n".join(lines)), soft_wrap=True)


def content_of(path: Path, files: int) -> str:
    if path.is_file():
        return "a shard that is no longer read"
    if path.parent.name == "shards":
        return f"{SHARDS.get(path.name.partition('-')[0])}, {files:,} shards"
    names = [each.name for each in path.glob("[!.]*") if each.suffix != ".lock"]
    if path.parent.name == "archives":
        return f"the images of {' '.join(names).removesuffix('.zip')}"
    return f"{' '.join(names)} from S3"
