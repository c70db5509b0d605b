"""What LeRobot's datasets call things, for both reading and writing them."""

from pathlib import Path

INFO_FILE = "meta/info.json"
TASKS_FILE = "meta/tasks.parquet"
CAMERA_PREFIX = "observation.images."
EXTRAS_VERSION = 1
EXPORT_MARK = "robotstack_export"
"""The attribute that the reader gives the episodes of our own export."""

FEATURES = {
    "action": "action",
    "qpos": "observation.state",
    "reward": "next.reward",
    "success": "next.success",
    "intervention": "intervention",
    # A name that starts with `observation` or `action` would become a policy's input or output.
    **{name: f"extra.{name}" for name in ("qvel", "effort", "base_action", "time", "state")},
}
"""By our column's name. `action` there is what was applied, since that is what policies learn from."""
REQUESTED_ACTION = "extra.requested_action"


def extras_path(folder: Path, episode: int) -> Path:
    """Where our export keeps what LeRobot's own metadata has no place for."""
    return folder / "meta" / "robotstack" / f"episode_{episode}.json"
