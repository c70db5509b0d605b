"""This module writes a whole dataset out of sight, so that half of one never passes for all of it."""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from robotstack.core import files
from robotstack.core.messages import RobotstackError, notify
from robotstack.data.formats.mapping import mapping_path
from robotstack.data.formats.raw import failed_write_reported
from robotstack.data.source import ORIGIN_FILE, STAGE_FOLDER

FORMAT_VERSION = 1


def write_dataset(
    out: str | Path, sources: Sequence[Path], settings: Mapping[str, Any], fill: Callable[[Path], None]
) -> None:
    """Give `fill` a hidden folder, with the whole files that an earlier call with these settings left."""
    folder = Path(out).expanduser()
    for source in sources:
        if folder.resolve().is_relative_to(source.resolve()):
            raise RobotstackError(f"{folder} would change its source, {source}. Choose a folder outside it.")
    stage, identity = folder / STAGE_FOLDER, {"source": _digest(sources), **settings}
    with files.claim_output(folder, ORIGIN_FILE, "dataset", FORMAT_VERSION, identity):
        if not (folder / ORIGIN_FILE).exists():
            _fill_stage(stage, identity, fill)
        elif not stage.exists():
            notify(f"{folder} has been written already.")
        # The origin leads, so that a crash in these few renames is continued. LeRobot's meta goes last.
        entries = files.visible_entries(stage)
        for entry in sorted(entries, key=lambda entry: (entry.name != ORIGIN_FILE, entry.name == "meta")):
            entry.rename(folder / entry.name)
        shutil.rmtree(stage, ignore_errors=True)
    (folder / files.LOCK_NAME).unlink(missing_ok=True)


def _fill_stage(stage: Path, identity: Mapping[str, Any], fill: Callable[[Path], None]) -> None:
    try:
        files.check_output(stage, ORIGIN_FILE, "dataset", FORMAT_VERSION, identity)
    except RobotstackError:  # of a source that has been mended since, or of other settings
        shutil.rmtree(stage)
    for leftover in stage.rglob(f".*{files.PARTIAL_SUFFIX}"):
        leftover.unlink()
    try:
        with failed_write_reported(stage.parent, "and the same command continues"):
            files.write_json(stage / ORIGIN_FILE, "dataset", FORMAT_VERSION, identity)
            fill(stage)
    except RobotstackError:
        if not any(path.is_file() and path.parent / ORIGIN_FILE != path for path in stage.rglob("[!.]*")):
            shutil.rmtree(stage, ignore_errors=True)  # there is nothing to continue from
        raise


def _digest(sources: Sequence[Path]) -> str:
    """Return a hash that changes when any of their files does."""
    digest = hashlib.sha256()
    for source in sources:
        for path in sorted(source.rglob("*")) if source.is_dir() else [source, mapping_path(source)]:
            if path.is_file() and not path.name.startswith("."):
                digest.update(repr((path.name, path.stat().st_size, path.stat().st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
