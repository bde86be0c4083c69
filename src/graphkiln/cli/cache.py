"""`graphkiln cache`."""

import time
from argparse import Namespace

from graphkiln.runtime import cache
from graphkiln.runtime.files import cache_folder


def manage(options: Namespace) -> None:
    entries = cache.entries()
    if options.action == "clear":
        cache.remove(entries)
        print(f"Removed {len(entries):,} entries ({sum(each.nbytes for each in entries):,} bytes).")
    elif options.action == "list":
        for each in entries:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.last_used))
            print(f"{used}{each.nbytes:>14,}  {each.kind}/{each.path.name}")
    else:
        print(f"folder   {cache_folder()}\nlimit    {cache.size_limit():,} bytes")
        for kind in [*sorted({each.kind for each in entries}), "total"]:
            sizes = [each.nbytes for each in entries if kind in (each.kind, "total")]
            print(f"{kind:9}{sum(sizes):,} bytes in {len(sizes):,} entries")
