"""`robotstack data convert`."""

from pathlib import Path
from typing import Literal

from robotstack.cli.parsing import command


@command
def main(
    source: Path,
    destination: Path,
    /,
    to: Literal["robotstack", "lerobot", "aloha"] = "robotstack",
    colours: Literal["rgb", "bgr"] | None = None,
    units: Literal["radians", "degrees", "other"] | None = None,
    rate: float | None = None,
    robot: str | None = None,
    protocol: str | None = None,
    camera: str | None = None,
    task: str | None = None,
    jpeg: bool = False,
    lossless: bool = False,
    preview: Path | None = None,
) -> None:
    """Convert a dataset. The source is never changed, and the same command continues where it stopped.

    Args:
        source: A folder of robotstack, ALOHA or LeRobot; or a file of robomimic, D4RL, R3M or Hu.
        destination: A new or empty folder.
        to: The format to write.
        colours: The order of the source's channels, where its files do not say.
        units: Of its joints. Degrees become radians, except for grippers; `other` stays as it is.
        rate: Its rows a second, where its files do not say.
        robot: The simulated task that it is of, so that its policies can be evaluated.
        protocol: That task's. By default, its first.
        camera: A name for the source's only camera.
        task: The task in words, for LeRobot.
        jpeg: With --to aloha, store JPEG in place of raw frames.
        lossless: With --to robotstack, store PNG in place of JPEG.
        preview: Convert nothing: draw both colour orders in this .png file, and print the numbers' ranges.
    """
    from robotstack.datatools.conversion import convert, preview_source

    if preview:
        print(*preview_source(source, preview), sep="\n")
        return
    done = convert(
        source,
        destination,
        to,
        colours=colours,
        units=units,
        rate=rate,
        robot=robot,
        protocol=protocol,
        camera=camera,
        task=task,
        jpeg=jpeg,
        lossless=lossless,
    )
    print(f"{destination} holds {done.episodes} episodes, from {done.source_format}.", *done.notes, sep="\n")
