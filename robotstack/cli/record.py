"""`robotstack record`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.robot import Quality


@command
def main(
    robot: str,
    episodes: int,
    out: Path,
    operator: str = "expert",
    seed: int = 0,
    protocol: str | None = None,
    cameras: tuple[str, ...] | None = None,
    image_size: tuple[int, int] | None = None,
    quality: Quality | None = None,
    shifts: tuple[str, ...] = (),
    distractors: str | None = None,
    frame_every: int = 1,
    lossless: bool = False,
    keep_failed: bool = False,
    max_failures: int = 100,
    workers: int | None = None,
    device: str = "auto",
) -> None:
    """Record demonstrations. Failed attempts are left out and counted; running it again fills the folder.

    Args:
        robot: A task from `robotstack list tasks`.
        episodes: How many the folder should hold in the end.
        out: The folder of episodes.
        operator: `expert`, or the folder of a trained run.
        seed: Of the first attempt's scene.
        protocol: By default, the task's first.
        cameras: By default, the task's own. Give none for state alone.
        image_size: Height and width. By default, the protocol's.
        quality: fast (the default) leaves out shadows, reflections and multisampling.
        shifts: Visual shifts to record under, all together.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        frame_every: Store frames on only every so many rows.
        lossless: Store frames as PNG, not JPEG.
        keep_failed: Save failed attempts too, marked as such.
        max_failures: Stop after this many failed attempts in a row.
        workers: Simulator processes. By default, one for each core. Episodes do not depend on it.
        device: Where a trained operator runs: auto, cpu, cuda or cuda:N.
    """
    from robotstack.operation.record import record

    recording = record(
        robot,
        out,
        episodes,
        operator=operator,
        seed=seed,
        protocol=protocol,
        cameras=cameras,
        image_size=image_size,
        quality=quality,
        shifts=shifts,
        distractors=distractors,
        frame_every=frame_every,
        lossless=lossless,
        keep_failed=keep_failed,
        max_failures=max_failures,
        workers=workers,
        device=device,
    )
    print(recording)
