"""`robotstack data merge`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(folders: tuple[Path, ...], /, out: Path) -> None:
    """Copy several folders' episodes into a new one, in order. They must agree on task, joints and cameras.

    Args:
        folders: Folders of episode_<n>.hdf5 files. They are not changed.
        out: A new or empty folder.
    """
    from robotstack.datatools.selection import merge_datasets

    print(f"{out} holds {merge_datasets(folders, out)} episodes.")
