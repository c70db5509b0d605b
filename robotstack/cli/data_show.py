"""`robotstack data show`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(
    folder: Path, /, out: Path | None = None, episodes: tuple[str, ...] = (), view: str | None = None
) -> None:
    """Write one page with each episode's video, joints and timing, or show them in Rerun.

    Args:
        folder: The folder of episode_<n>.hdf5 files, ours or ALOHA's.
        out: The page to write. By default, the folder's name with .html, beside it.
        episodes: Numbers from the files' names, as in `0 4 7-9`. By default, all.
        view: Use Rerun: `window`, or an .rrd file to write.
    """
    from robotstack.datatools.show import show_in_rerun, show_page

    if view:
        show_in_rerun(folder, view, episodes)
    if out or not view:
        print(
            f"Page: {show_page(folder, out or f'{folder.expanduser().resolve()}.html', episodes).resolve()}"
        )
