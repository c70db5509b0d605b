"""`robotstack data convert`."""

from pathlib import Path
from typing import Any, Literal

from robotstack.cli.data_mapping import NO_FLAGS, MappingFlags
from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError


@command
def main(
    source: Path,
    destination: Path,
    /,
    to: Literal["robotstack", "lerobot", "aloha"] = "robotstack",
    robot: str | None = None,
    protocol: str | None = None,
    camera: str | None = None,
    task: str | None = None,
    jpeg: bool = False,
    lossless: bool = False,
    keep_cameras: tuple[str, ...] | None = None,
    image_size: tuple[int, int] | None = None,
    resample: float | None = None,
    preview: Path | None = None,
    reading: MappingFlags = NO_FLAGS,
) -> None:
    """Convert a dataset. The source is never changed, and the same command continues where it stopped.

    Args:
        source: A folder of HDF5 files or of LeRobot, one HDF5 file, or a pickle of R3M or Hu.
        destination: A new or empty folder.
        to: The format to write.
        robot: The simulated task that it is of, so that its policies can be evaluated; or `unknown`.
        protocol: That task's. By default, its first.
        camera: A name for the source's only camera.
        task: The task in words, in place of any that the source has.
        jpeg: With --to aloha, store JPEG in place of raw frames.
        lossless: With --to robotstack, store PNG in place of JPEG.
        keep_cameras: Write only these cameras. NEW=OLD renames one.
        image_size: Resize every frame to this height and width.
        resample: Interpolate the rows to this rate in Hz, with the nearest frames.
        preview: Convert nothing: draw both colour orders in this .png file, and print the numbers' ranges.
    """
    from robotstack.datatools.conversion import convert
    from robotstack.datatools.preview import preview_source

    writing: dict[str, Any] = {"robot": robot, "protocol": protocol, "camera": camera, "task": task}
    writing |= {"jpeg": jpeg, "lossless": lossless}
    writing |= {"keep_cameras": keep_cameras, "image_size": image_size, "resample": resample}
    if preview:
        unused = writing | {"colours": reading.colours, "to": to != "robotstack"}
        if given := [f"--{name.replace('_', '-')}" for name, value in unused.items() if value]:
            raise RobotstackError(
                f"--preview converts nothing, and draws both colour orders. Leave out {', '.join(given)}."
            )
        print(*preview_source(source, preview, mapping=reading.for_source(source)), sep="\n")
        return
    done = convert(source, destination, to, **writing, mapping=reading.for_source(source))
    print(f"{destination} holds {done.episodes} episodes, from {done.source_format}.", *done.notes, sep="\n")
