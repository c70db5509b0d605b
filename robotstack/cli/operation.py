"""This module holds the commands `record`, `teleop`, `replay` and `deploy`."""

from pathlib import Path
from typing import Literal

from robotstack.cli.parsing import command
from robotstack.core.robot import Quality
from robotstack.core.seeds import EVALUATION_SEED


@command
def record_command(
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


@command
def teleop_command(
    robot: str,
    operator: Literal["leader", "keyboard"] | None = None,
    steps: int | None = None,
    protocol: str | None = None,
    view: str | None = None,
    yes: bool = False,
) -> None:
    """Drive a robot, and record nothing.

    Args:
        robot: A rig file, a simulated task or a plug-in's robot.
        operator: By default a rig's leaders, and a simulator's keyboard.
        steps: Stop after this many. By default, q stops.
        protocol: A simulated task's.
        view: Show the cameras and the joints in Rerun: `window`, or an .rrd file to write.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    from robotstack.runtime.commands import teleop

    print(teleop(robot, operator=operator, steps=steps, protocol=protocol, view=view, yes=yes) or "Stopped.")


@command
def replay_command(
    source: Path,
    /,
    robot: str | None = None,
    episode: int = 0,
    protocol: str | None = None,
    view: str | None = None,
    yes: bool = False,
) -> None:
    """Play an episode's actions on a robot.

    Args:
        source: An episode's file, or a folder of them.
        robot: A rig file, a simulated task or a plug-in's robot. By default, the episode's task.
        episode: In a folder, the position of the one to play.
        protocol: A simulated task's. By default, the episode's.
        view: Show the cameras and the joints in Rerun: `window`, or an .rrd file to write.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    from robotstack.runtime.commands import replay

    print(replay(source, robot, episode=episode, protocol=protocol, view=view, yes=yes) or "Stopped.")


@command
def deploy_command(
    run: str,
    /,
    robot: str,
    episodes: int = 1,
    steps: int | None = None,
    out: Path | None = None,
    horizon: int | None = None,
    ensemble: float | None = None,
    seed: int = EVALUATION_SEED,
    protocol: str | None = None,
    view: str | None = None,
    device: str = "auto",
    rtc: bool = True,
    takeover: bool = False,
    task: str | None = None,
    sound: bool = True,
    yes: bool = False,
) -> None:
    """Run a trained policy on a robot. It is checked against the robot, and warmed up, before anything moves.

    Args:
        run: A run's folder, or a server's ws://HOST:PORT.
        robot: A rig file, a simulated task or a plug-in's robot.
        episodes: Rollouts.
        steps: In each. By default, the robot's episode length.
        out: A folder in which to record them. The keys d and r leave one out.
        horizon: Steps between predictions. By default a whole chunk is played.
        ensemble: Predict as often as possible, and average the chunks with this decay. ACT uses 0.01.
        seed: Of the first scene, in a simulator or on the virtual rig.
        protocol: A simulated task's. By default, the run's.
        view: Show the cameras and the joints in Rerun: `window`, or an .rrd file to write.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        rtc: Real-time chunking: a flow policy continues the actions that play while it predicts.
        takeover: The leaders follow, and the space bar passes control to you and back. In a simulator, the
            expert takes over. A rollout may then be twice as long.
        task: The task in words, which each recorded episode stores.
        sound: Sound each cue, as well as showing it.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    from robotstack.core.chunks import Execution
    from robotstack.runtime.commands import deploy

    deploy(
        run,
        robot,
        episodes=episodes,
        steps=steps,
        seed=seed,
        execution=Execution(horizon, ensemble, rtc=rtc),
        out=out,
        device=device,
        report=lambda played: print(played, flush=True),
        takeover=takeover,
        task=task,
        sound=sound,
        protocol=protocol,
        view=view,
        yes=yes,
    )
