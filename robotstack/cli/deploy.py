"""`robotstack deploy`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.seeds import EVALUATION_SEED


@command
def main(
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
        execution=Execution(horizon, ensemble, rtc=None if rtc else False),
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
