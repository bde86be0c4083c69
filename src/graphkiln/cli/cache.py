"""`graphkiln cache`: shows, lists or clears the disk cache of compiled code."""

import time
from argparse import Namespace

from graphkiln.runtime import cache
from graphkiln.runtime.files import cache_folder


def manage(options: Namespace) -> None:
    entries = cache.entries()
    if options.action == "clear":
        cache.remove(entries)
        print(f"Removed {len(entries):,} entries ({sum(entry.nbytes for entry in entries):,} bytes).")
    elif options.action == "list":
        for entry in entries:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            print(f"{used}{entry.nbytes:>14,}  {entry.kind}/{entry.path.name}")
    else:
        print(f"folder   {cache_folder()}\nlimit    {cache.size_limit():,} bytes")
        for kind in [*sorted({entry.kind for entry in entries}), "total"]:
            sizes = [entry.nbytes for entry in entries if kind in (entry.kind, "total")]
            print(f"{kind:9}{sum(sizes):,} bytes in {len(sizes):,} entries")
