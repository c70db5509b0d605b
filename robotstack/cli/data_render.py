"""`robotstack data render`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.robot import Quality


@command
def main(
    source: Path,
    destination: Path,
    /,
    cameras: tuple[str, ...] | None = None,
    image_size: tuple[int, int] | None = None,
    quality: Quality | None = None,
    shifts: tuple[str, ...] | None = None,
    distractors: str | None = None,
    frame_every: int | None = None,
    seed: int = 0,
    lossless: bool = False,
    workers: int | None = None,
) -> None:
    """Render simulated episodes again from their states, with the same actions. Other settings are kept.

    Args:
        source: A folder of simulated episodes, or a file of robomimic.
        destination: A new or empty folder.
        cameras: Any of the scene's.
        image_size: Height and width.
        quality: fast leaves out shadows, reflections and multisampling. draft also simplifies the meshes.
        shifts: Visual shifts, all together. `varied` gives each episode lights and a surface of its own.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        frame_every: Store frames on only every so many rows.
        seed: The number of the first episode's `varied` shift.
        lossless: Store frames as PNG, not JPEG.
        workers: Simulator processes. By default, one for each core.
    """
    from robotstack.datatools.rendering import render_again

    count = render_again(
        source,
        destination,
        cameras=cameras,
        image_size=image_size,
        quality=quality,
        shifts=shifts,
        distractors=distractors,
        frame_every=frame_every,
        seed=seed,
        lossless=lossless,
        workers=workers,
    )
    print(f"{destination} holds {count} episodes.")
