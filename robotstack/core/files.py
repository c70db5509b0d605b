"""This module writes so that a crash leaves the old file or the new one, and reads versioned files."""

import errno
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from robotstack.core.config import differences
from robotstack.core.messages import RobotstackError

Migrate = Callable[[dict[str, Any]], dict[str, Any]]

MAX_JSON_BYTES = 64_000_000
PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".lock"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def partial_path(path: Path) -> Path:
    """Return the hidden name under which this process writes `path` until it is whole."""
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")


def publish(partial: Path, path: Path) -> None:
    """Sync a finished file, and give it its name in one step."""
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; it becomes `path` only if the block ends without an error."""
    partial = partial_path(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Store `content` under a header that says what it is, such as `checkpoint`, and in which version."""
    header = {"format": f"robotstack.{kind}", "format_version": version}
    write_text(path, json.dumps({**header, **content}, indent=2, ensure_ascii=False) + "\n")


def require_fetched(path: Path, error: type[RobotstackError] = RobotstackError) -> None:
    """Refuse the few lines of text that a clone without Git LFS has in the place of a large file."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise error(
                f"{path} is a Git LFS pointer, and its content has not been downloaded. Install Git LFS, "
                "and run `git lfs pull` in its repository."
            )


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Return the content that `write_json` stored, without its header. A later version is refused."""
    require_fetched(path)
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise RobotstackError(f"{path} is over 64 MB, too large for robotstack's {kind} file.")
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=_migrated)
    except OSError as error:
        raise RobotstackError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise RobotstackError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(content, dict) or content.pop("format", None) != f"robotstack.{kind}":
        raise RobotstackError(f"{path} is not robotstack's {kind} file. Check the path.")
    check_version(path, content.pop("format_version", None), version)
    return content


def _migrated(table: dict[str, Any]) -> dict[str, Any]:
    """Evaluations, trials and improvements of earlier releases store a switch only where it was changed."""
    if isinstance(execution := table.get("execution"), dict):
        execution["rtc"] = execution.get("rtc") is not False
        execution["watch"] = bool(execution.get("watch"))
    if table.get("format") == "robotstack.evaluation" and "scene" in table:  # the plan, not the summary
        table["end_early"] = bool(table.get("end_early"))
    if table.get("format") == "robotstack.trial" and isinstance(design := table.get("design"), dict):
        design["sequential"] = bool(design.get("sequential"))
    return table


def check_version(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise RobotstackError(f"{path} has no valid format version. Restore it from a copy.")
    if found > supported:
        raise RobotstackError(
            f"{path} has format version {found}, and this robotstack reads up to {supported}. "
            "Upgrade robotstack."
        )


def append_jsonl(path: Path, row: Mapping[str, Any]) -> None:
    """To go on with a log after a crash, first rewrite it with the rows that `read_jsonl` finds."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a log, if it exists, less a last line that a crash cut short."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise RobotstackError(f"{path} is damaged ({error}). Restore it, or delete it.") from error


def visible_entries(folder: Path) -> list[Path]:
    """Return what a folder holds, hidden files aside, or nothing if it does not exist yet."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise RobotstackError(f"{folder} is a file. Give a folder instead.")
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def unused_path(folder: Path, name: str) -> Path:
    """Return a path in the folder that is free, for advice to name: `name`, or else `name_2` and so on."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(folder / each for each in names if not (folder / each).exists())


def check_output(
    folder: Path, marker: str, kind: str, version: int, identity: Mapping[str, Any], migrate: Migrate = dict
) -> None:
    """Refuse a folder that holds anything but this same job. Changes nothing on disk.

    A job stores its `identity` (plain data) in the JSON file `marker`, among any other keys.
    `migrate` brings what an earlier release stored there up to date.
    """
    entries = visible_entries(folder)
    if (folder / marker) in entries:
        stored = migrate(read_json(folder / marker, kind, version))
        if changes := list(differences({key: stored.get(key) for key in identity}, dict(identity))):
            raise RobotstackError(
                f"{folder} holds another {kind}: {'; '.join(changes[:3])}. "
                "Choose a new output folder, or repeat the original settings to continue it."
            )
    elif entries:
        raise RobotstackError(
            f"{folder} already holds other files, such as {entries[0].name}. Choose a new or empty folder."
        )


@contextmanager
def claim_output(
    folder: Path, marker: str, kind: str, version: int, identity: Mapping[str, Any], migrate: Migrate = dict
) -> Iterator[None]:
    """Be the only writer of a folder that is empty or holds this same job. Read the folder only inside."""
    check_output(folder, marker, kind, version, identity, migrate)  # a stranger's folder gets no lock file
    with exclusive_folder(folder):
        check_output(folder, marker, kind, version, identity, migrate)
        yield


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Create the folder, keep other robotstack processes out, and clear what a crashed one left.

    A folder that was created here, and received nothing, is removed again.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:  # where the file system has no `flock`, filelock uses the presence of the file instead
        held = filelock.FileLock(folder / LOCK_NAME, blocking=False).acquire()
    except filelock.Timeout as error:
        raise RobotstackError(
            f"Another robotstack process is writing to {folder}. Wait for it, or choose another folder."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise RobotstackError(
            f"The file system of {folder} cannot lock files, so two commands could mix their results there. "
            "Choose a folder on a local disk, or mount this one with locks (on NFS, local_lock=flock)."
        ) from error
    with held:
        try:
            _clear_partials(folder)
            yield
        finally:
            _clear_partials(folder)
            if created and list(folder.glob("*")) == [folder / LOCK_NAME]:
                (folder / LOCK_NAME).unlink()
                with suppress(OSError):  # another process has begun to use it
                    for path in created:
                        path.rmdir()


def _clear_partials(folder: Path) -> None:
    for leftover in [*folder.glob(f".*{PARTIAL_SUFFIX}"), *folder.glob(f"checkpoints/.*{PARTIAL_SUFFIX}")]:
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """Return, uncreated, a folder for what can be made again, under $ROBOTSTACK_CACHE or the user's cache.

    $ROBOTSTACK_CACHE_FEATURES and the like move one kind alone.
    """
    if own := os.environ.get(f"ROBOTSTACK_CACHE_{name.upper()}"):
        return Path(own).expanduser()
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ROBOTSTACK_CACHE") or user_cache / "robotstack").expanduser() / name


def versions(*packages: str) -> dict[str, str]:
    """Return the installed versions of robotstack and of these packages, to store beside results."""
    found = {}
    for package in ("robotstack", *packages):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
