"""`robotstack record`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.robot import Quality


@command
def main(
    robot: str,
    episodes: int,
    out: Path,
    operator: str | None = None,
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
    steps: int | None = None,
    view: str | None = None,
    device: str = "auto",
    task: str | None = None,
    sound: bool = True,
    yes: bool = False,
) -> None:
    """Record demonstrations. Failed attempts are left out and counted; running it again fills the folder.

    Args:
        robot: A rig file, or a name from `robotstack list tasks` or `list robots`.
        episodes: How many the folder should hold in the end.
        out: The folder of episodes.
        operator: expert (a simulator's default), leader (a rig's), keyboard, a run's folder or ws://HOST:PORT.
        seed: Of the first attempt's scene.
        protocol: By default, the task's first.
        cameras: By default, the task's own. Give none for state alone.
        image_size: Height and width. By default, the protocol's.
        quality: fast (the default) leaves out shadows, reflections and multisampling. draft also
            simplifies the meshes.
        shifts: Visual shifts to record under, all together.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        frame_every: Store frames on only every so many rows.
        lossless: Store frames as PNG, not JPEG.
        keep_failed: Save failed attempts too, marked as such.
        max_failures: Stop after this many failed attempts in a row.
        workers: Simulator processes. By default, one for each core. Episodes do not depend on it.
        steps: The most in an episode. By default, the robot's.
        view: Record one episode at a time, and show it in Rerun: `window`, or an .rrd file to write.
        device: Where a trained operator runs: auto, cpu, cuda or cuda:N.
        task: The task in words, which each episode stores.
        sound: Sound the cues that a person at the robot gets, as well as showing them.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    from robotstack.runtime.record import record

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
        steps=steps,
        view=view,
        task=task,
        sound=sound,
        yes=yes,
    )
    print(recording)
