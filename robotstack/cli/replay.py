"""`robotstack replay`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(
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
