"""`robotstack data trim`."""

from pathlib import Path
from typing import Annotated

import tyro

from robotstack.cli.data_mapping import NO_FLAGS, MappingFlags
from robotstack.cli.parsing import command
from robotstack.cli.printing import print_table
from robotstack.core.errors import RobotstackError


@command
def main(
    folder: Path,
    /,
    out: Path | None = None,
    tolerance: float = 0.02,
    keep_before: float = 0.2,
    keep_after: float = 0.5,
    lossless: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    reading: MappingFlags = NO_FLAGS,
) -> None:
    """Copy a dataset without the idle rows at the start and the end of each episode.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's. It is not changed.
        out: A new or empty folder. Without one, the cuts are only listed.
        tolerance: The robot is idle while it is this near its first or last pose, in radians or metres.
        keep_before: Seconds to keep before it starts to move.
        keep_after: Seconds to keep after it has stopped.
        lossless: Store another tool's frames as PNG, and not as JPEG. Our own are copied as they are.
    """
    from robotstack.datatools.trimming import trim_dataset

    if lossless and not out:
        raise RobotstackError("--lossless has an effect only with --out. Give both.")
    cuts = trim_dataset(
        folder,
        out,
        tolerance=tolerance,
        keep_before=keep_before,
        keep_after=keep_after,
        lossless=lossless,
        mapping=reading.for_source(folder),
    )
    changed = [cut for cut in cuts if cut.start_seconds or cut.end_seconds]
    if changed:
        rows = ([c.file, f"{c.start_seconds:.1f} s", f"{c.end_seconds:.1f} s", len(c.rows)] for c in changed)
        print_table([["EPISODE", "START", "END", "ROWS LEFT"], *rows])
    seconds = sum(cut.start_seconds + cut.end_seconds for cut in changed)
    summary = f"{seconds:.1f} idle seconds in {len(changed)} of {len(cuts)} episodes"
    print(
        f"{out} holds them all, less {summary}." if out else f"There are {summary}. Give --out to cut them."
    )
