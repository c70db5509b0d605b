"""This module fetches weights once, from the Hugging Face hub or from their authors' URL."""

import errno
import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import filelock
import huggingface_hub as hub
from huggingface_hub import errors

from robotstack.core.environment import no_telemetry
from robotstack.core.files import PARTIAL_SUFFIX, atomic_path, cache_folder
from robotstack.core.messages import RobotstackError, notify, progress
from robotstack.encoders.catalogue import Source
from robotstack.encoders.weights import MAX_WEIGHT_BYTES, read_tensors

_CHUNK = 1_000_000  # bytes, so that progress counts megabytes
_TIMEOUT = 30  # seconds of silence


def fetch(name: str, source: Source) -> Path:
    """Return the local file of an encoder's weights, downloaded unless it is in the cache."""
    folder = cache_folder("weights") / name.replace(":", "-")
    if source.url is None:
        placed = [folder / file for file in source.files if (folder / file).is_file()]
        fix = f"save the file as {folder / source.files[0]}, or pass its path with --weights"
        return placed[0] if placed else hub_file(str(source.repo), source.files, fix)
    path = folder / Path(urlsplit(source.url).path).name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):  # the jobs of a study share one download
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            if not path.exists():
                _download(source.url, source.checksum, path)
    else:
        _verify(path, source.checksum)
    return path


@no_telemetry()
def hub_file(repo: str, files: Sequence[str], fix: str) -> Path:
    """Return the first of these files that a hub repository has. One that is cached needs no network."""
    try:
        for file in files:
            if isinstance(cached := hub.try_to_load_from_cache(repo, file), str):
                return Path(cached)
        for file in files[:-1]:
            try:
                return Path(hub.hf_hub_download(repo, file))
            except errors.EntryNotFoundError as error:
                # A mirror's plain 404 is reported in the same way as no answer.
                if isinstance(error, errors.LocalEntryNotFoundError) and _status(error) != 404:
                    raise
        return Path(hub.hf_hub_download(repo, files[-1]))
    except Exception as error:  # the hub's client passes on the errors of whichever transport it uses
        raise _hub_error(repo, files[0], error, fix) from error


def _hub_error(repo: str, file: str, error: Exception, fix: str) -> RobotstackError:
    if is_full_disk(error):
        return RobotstackError(f"The disk has no room for {repo}/{file}. Free some space, or set HF_HOME.")
    reasons = {
        errors.HFValidationError: "that is neither a folder nor a repository's name",
        errors.GatedRepoError: "the repository is gated: accept its terms, and run `hf auth login`",
        errors.RepositoryNotFoundError: "there is no such public repository",
        errors.LocalEntryNotFoundError: "the hub is out of reach, or HF_HUB_OFFLINE is set",
        errors.EntryNotFoundError: "the repository has no such file",
    }
    other = str(error).partition("\n")[0][:200] or type(error).__name__
    reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), other)
    advice = "Check the name and the network"
    if status := _status(error):
        reason = f"the hub answered {status} {http.client.responses.get(status, '')}".strip()
        if status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
            advice = "Check that your token, and any proxy or mirror, allows this repository"
        elif status >= 500 or status in (http.HTTPStatus.REQUEST_TIMEOUT, http.HTTPStatus.TOO_MANY_REQUESTS):
            advice = "Try again later"
        else:
            advice = "Check the name, and that any mirror in HF_ENDPOINT has this repository"
    return RobotstackError(
        f"Cannot download {hub.constants.ENDPOINT}/{repo}/resolve/main/{file} ({reason}). "
        f"{advice}, or download it elsewhere and {fix}."
    )


def _status(error: Exception) -> int | None:
    """Return the status of an answer that the client did not expect, and reports as if there were none."""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    return cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _download(url: str, checksum: str | None, path: Path) -> None:
    """Only a whole file of weights with the right checksum reaches the cache."""
    notify(f"Downloading {url}")
    with atomic_path(path) as partial:
        try:
            _stream(url, partial)
            read_tensors(partial)
            _verify(partial, checksum)
        except (RobotstackError, OSError, http.client.HTTPException) as error:
            if is_full_disk(error):
                raise RobotstackError(
                    f"The disk has no room for {path}. Free some space, or set ROBOTSTACK_CACHE."
                ) from error
            reason = str(error).replace(str(partial), "the file").partition(". ")[0] or type(error).__name__
            raise RobotstackError(
                f"Cannot download {url} ({reason}). Check the network and try again, or download it "
                f"elsewhere and save it as {path}, or pass its path with --weights."
            ) from error


def _stream(url: str, path: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "robotstack"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response, path.open("wb") as file:
        expected = response.length or 0  # a server need not say
        with progress("Megabytes", -(-expected // _CHUNK) or MAX_WEIGHT_BYTES // _CHUNK) as advance:
            while chunk := response.read(_CHUNK):
                if max(expected, file.tell()) > MAX_WEIGHT_BYTES:
                    raise RobotstackError(f"it is over the limit of {MAX_WEIGHT_BYTES / 1e9:.0f} GB")
                file.write(chunk)
                advance()
        if file.tell() < expected:
            raise RobotstackError(f"it was truncated after {file.tell()} of {expected} bytes")


def _verify(path: Path, checksum: str | None) -> None:
    if checksum is None:
        return
    algorithm, _, published = checksum.partition(":")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, algorithm).hexdigest()[: len(published)]
    if found != published:
        raise RobotstackError(
            f"{path} has the {algorithm} checksum {found}, not the published {published}. "
            "Delete it, and it will be downloaded again."
        )
