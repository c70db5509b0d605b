"""`robotstack data select`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(
    folder: Path,
    /,
    out: Path,
    keep: tuple[str, ...] = (),
    drop: tuple[str, ...] = (),
    drop_failed: bool = False,
) -> None:
    """Copy some of a folder's episodes into a new one, numbered from 0.

    Args:
        folder: The folder of episode_<n>.hdf5 files. It is not changed.
        out: A new or empty folder.
        keep: Numbers from the files' names, as in `0 4 7-9`. By default, all.
        drop: Numbers to leave out.
        drop_failed: Leave out those that are marked as failures.
    """
    from robotstack.datatools.selection import select_episodes

    print(
        f"{out} holds {select_episodes(folder, out, keep=keep, drop=drop, drop_failed=drop_failed)} episodes."
    )
