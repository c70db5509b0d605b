"""`robotstack data merge`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(folders: tuple[Path, ...], /, out: Path) -> None:
    """Copy several datasets' episodes into a new folder. They must agree on cameras, joints and rate.

    Args:
        folders: Datasets, ours or other tools'. They are not changed.
        out: A new or empty folder.
    """
    from robotstack.datatools.selection import merge_datasets

    print(f"{out} holds {merge_datasets(folders, out)} episodes.")
