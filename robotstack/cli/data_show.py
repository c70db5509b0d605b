"""`robotstack data show`."""

from pathlib import Path

from robotstack.cli.data_mapping import NO_FLAGS, MappingFlags
from robotstack.cli.parsing import command


@command
def main(
    folder: Path,
    /,
    out: Path | None = None,
    episodes: tuple[str, ...] = (),
    view: str | None = None,
    reading: MappingFlags = NO_FLAGS,
) -> None:
    """Write one page with each episode's video, joints and timing, or show them in Rerun.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's.
        out: The page to write. By default, the folder's name with .html, beside it.
        episodes: Numbers from the files' names, or else positions, as in `0 4 7-9`. By default, all.
        view: Use Rerun: `window`, or an .rrd file to write.
    """
    from robotstack.datatools.show import show_in_rerun, show_page

    if view:
        show_in_rerun(folder, view, episodes, mapping=reading.for_source(folder))
    if out or not view:
        page = show_page(
            folder,
            out or f"{folder.expanduser().resolve()}.html",
            episodes,
            mapping=reading.for_source(folder),
        )
        print(f"Page: {page.resolve()}")
