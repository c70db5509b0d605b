"""A folder of demonstrations that is being filled, by any operator on any robot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robotstack.core.config import differences
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.data.dataset import episode_files, episode_path, open_episode
from robotstack.data.episode import Episode
from robotstack.policies.runs import RUN_FILE

MAX_EPISODES = 100_000


@dataclass(frozen=True)
class Recording:
    folder: Path
    episodes: int
    """In the folder, old and new."""
    new_episodes: int
    failed_attempts: int
    """Left out by this call."""

    def __str__(self) -> str:
        return (
            f"{self.folder} holds {self.episodes} episodes, {self.new_episodes} of them new. "
            f"Failed attempts left out: {self.failed_attempts}."
        )


def saved_episodes(
    folder: Path, spec: RobotSpec, cameras: Sequence[str], scene: dict[str, Any] | None
) -> list[Episode]:
    """What the folder holds already, which must be of the same kind as what is to be added."""
    if (folder / RUN_FILE).exists() or (folder / "evaluation.json").exists():
        raise RobotstackError(f"{folder} holds a run or an evaluation. Choose another folder for episodes.")
    wanted = _kind(spec, {camera: spec.cameras[camera] for camera in cameras}, scene)
    episodes = [open_episode(path) for path in episode_files(folder).values()]
    for episode in episodes:
        found = _kind(episode.info.spec, episode.image_sizes, episode.info.scene)
        if difference := next(differences(found, wanted), None):
            raise RobotstackError(
                f"{folder} holds another recording: in {episode.path.name}, {difference}. "
                "Choose a new output folder, or repeat the original settings to fill it."
            )
    return episodes


def next_path(folder: Path) -> Path:
    return episode_path(folder, max(episode_files(folder), default=-1) + 1)


def _kind(spec: RobotSpec | None, cameras: dict[str, Any], scene: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "the robot": spec.name if spec else "that of another recorder",
        "the rate": spec and spec.rate_hz,
        "the joints": spec and spec.joint_names,
        "the cameras": sorted(cameras),
        "the image size": cameras,
        # The cameras' sizes are compared above, whether they were given or the protocol's.
        "the scene": scene and {name: value for name, value in scene.items() if name != "image_size"},
    }
