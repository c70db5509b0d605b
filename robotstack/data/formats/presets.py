"""This module lists the layouts that are known by name. To know another, add it to `PRESETS`."""

from dataclasses import dataclass, replace
from typing import Any

from robotstack.data.formats.mapping import DatasetMapping, as_fields

ALOHA_RATE_HZ = 50.0
MODEL_NOTE = "robosuite_model"
"""The key, in an episode's notes, of the MJCF in which its `state` column can be rendered."""

# What recorders call the facts that they store, in attributes or in arrays.
RATE_KEYS = (
    "rate_hz|fps|frame_rate|control_freq|control_frequency|frequency|hz|env_args.env_kwargs.control_freq"
)
PERIOD_KEYS = (("dt",), ("env_args.sim_args.dt", "env_args.sim_args.decimation"))  # each a product, in s
TIME_KEYS = "timestamps|timestamp|time_stamp|time|**/timestamps|**/timestamp|observations/time"
NOTE_KEYS = {"sim": "sim", MODEL_NOTE: "model_file", "robot_type": "robot_type"}
_TASK_KEYS = (
    "task|language_instruction|language_raw|instruction|instructions|prompt|task_description|seen|"
    "problem_info.language_instruction|ep_meta.lang|env_args.env_name|env_info.env_id"
)

LEROBOT_FEATURES = {
    "action": "action",
    "qpos": "observation.state",
    "reward": "next.reward",
    "success": "next.success",
    "intervention": "intervention",
    # A name that starts with `observation` or `action` would become a policy's input or output.
    **{name: f"extra.{name}" for name in ("qvel", "effort", "base_action", "time", "state")},
}
"""LeRobot's name for each of our columns. Its `action` is what was applied, which policies learn from."""
REQUESTED_ACTION = "extra.requested_action"
EXPORT_MARK = "robotstack_export"
"""The attribute that marks our own export. In ALOHA's format, it holds the episode's `EpisodeInfo`."""
ZARR_MARK = "zarr_store"
"""The attribute that the reader of Zarr stores gives them."""


@dataclass(frozen=True)
class Preset:
    title: str
    mapping: DatasetMapping
    """A mapping, whose arrays may be absent unless `requires` names them too."""
    requires: tuple[str, ...] = ()
    """The arrays and attributes that mark it. `name=value` also gives a value, or an array's width."""
    robot: str | None = None
    """The name in the episodes' spec. `{}` stands for the environment that the file names."""
    opencv: bool = False
    """Whether its recorder hands RGB to OpenCV's encoder, which expects BGR, and pads to one length."""
    sidecar: str | None = None
    """A JSON file of further attributes, from the episode's folder. `{}` stands for its file's stem."""
    ignored: tuple[str, ...] = ()
    """Arrays that only repeat what is read, and so are not reported as left out."""
    note: str | None = None
    group: str = ""
    """What stands before the name of every array, and so is no part of a camera's."""

    def variant(self, **changes: Any) -> "Preset":
        """Return a copy in which these fields, its own or its mapping's, are changed."""
        own = {name: changes.pop(name) for name in changes.keys() & vars(self)}
        return replace(self, **own, mapping=self.mapping | DatasetMapping(**as_fields(changes)))


_ANY = Preset("your mapping", DatasetMapping(cameras=("**",), orientation="upright", task_key=_TASK_KEYS))
CUSTOM = _ANY.variant(colours="rgb", units="radians")

_ALOHA = CUSTOM.variant(
    title="ALOHA",
    requires=("action", "observations/qpos"),
    action="action",
    qpos="observations/qpos",
    cameras="observations/images/**|**",
    qvel="observations/qvel",
    effort="observations/effort",
    base_action="base_action",
    intervention="intervention",
    rate=ALOHA_RATE_HZ,
    actions="absolute",
    opencv=True,
    sidecar="instructions.json",
    ignored=("compress_len",),
)
_ROBOMIMIC = CUSTOM.variant(
    title="robomimic",
    requires=("actions", "env_args.env_name|env_args.type|obs/robot0_eef_pos|model_file"),
    action="actions",
    qpos=[f"obs/robot{n}_{part}" for n in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")],
    cameras="obs/**",
    state="states",
    reward="rewards",
    actions="relative",
    robot="robomimic/{}",
    ignored=("dones",),
)
_LIBERO = _ROBOMIMIC.variant(
    title="LIBERO",
    requires=("actions", "obs/joint_states", "obs/gripper_states"),
    qpos=("obs/joint_states", "obs/gripper_states"),
    rate=20,
    orientation="upside-down",
    robot="libero",
)
_LEROBOT = _ANY.variant(**LEROBOT_FEATURES).variant(
    title="LeRobot",
    requires=("codebase_version",),
    action="action|actions",  # the second names are openpi's
    qpos="observation.state|state",
    qvel="extra.qvel|observation.velocity",
    effort="extra.effort|observation.effort",
    state="extra.state|observation.environment_state",
    ignored=("timestamp", "frame_index", "episode_index", "task_index", "index", "next.done"),
)
_EXPORT = _LEROBOT.variant(requires=(*_LEROBOT.requires, EXPORT_MARK), colours="rgb", units="radians")
_PICKLE = _ANY.variant(action="actions", reward="rewards", units="radians", actions="relative")
_REPLAY_BUFFER = _ANY.variant(
    title="Diffusion Policy",
    requires=(ZARR_MARK, "meta/episode_ends", "data/action"),
    episode_ends="meta/episode_ends",
    action="data/action",
    qpos="data/robot_eef_pose|data/agent_pos",
    cameras="data/**",
    colours="rgb",
    group="data/",
)
_UMI_POSES = [
    f"data/robot{n}_{part}" for n in (0, 1) for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")
]
_UMI = _REPLAY_BUFFER.variant(
    title="UMI",
    requires=(ZARR_MARK, "meta/episode_ends", *_UMI_POSES[:3]),
    qpos=_UMI_POSES,
    units="radians",
    actions="absolute",
    note="Its poses are of the hand, and not of joints: a position, a rotation vector and a width in metres.",
)
_ISAAC_JOINTS = "obs/joint_pos|obs/robot_joint_pos|states/articulation/robot/joint_position"

# The first that fits is taken, so a variant stands before its base.
PRESETS = {
    "robotstack-clamped": _EXPORT.variant(
        requires=(*_EXPORT.requires, REQUESTED_ACTION), action=REQUESTED_ACTION, applied_action="action"
    ),
    "robotstack-export": _EXPORT,
    "droid": _LEROBOT.variant(
        title="LeRobot with DROID's names",
        requires=(*_LEROBOT.requires, "joint_position", "gripper_position"),
        qpos=("joint_position", "gripper_position"),
    ),
    "lerobot": _LEROBOT,
    "aloha": _ALOHA,
    # Its files cannot be told from ALOHA's, so it is only taken by name.
    "agilex": _ALOHA.variant(title="AgileX", rate=30),
    "robotwin": CUSTOM.variant(
        title="RoboTwin",
        requires=("joint_action/vector",),
        action="joint_action/vector",
        qpos="joint_action/vector",
        cameras=("observation/*/rgb", "*_rgb"),
        action_offset=1,
        actions="absolute",
        opencv=True,
        sidecar="../instructions/{}.json",
    ),
    "robomind": _ANY.variant(
        title="RoboMIND",
        requires=("master/joint_position*", "puppet/joint_position*"),
        action="master/joint_position|master/joint_position_*",
        qpos="puppet/joint_position|puppet/joint_position_*",
        cameras="observations/rgb_images/*",
        units="radians",
        actions="absolute",
    ),
    "libero-upright": _LIBERO.variant(
        requires=(*_LIBERO.requires, "macros_image_convention=opencv"), orientation="upright"
    ),
    "libero": _LIBERO,
    "isaaclab": _ROBOMIMIC.variant(
        title="Isaac Lab",
        requires=(*_ROBOMIMIC.requires, "env_args.type=2", _ISAAC_JOINTS),
        qpos=_ISAAC_JOINTS,
        qvel="obs/joint_vel",
        robot="isaaclab/{}",
    ),
    "robomimic": _ROBOMIMIC,
    "maniskill": CUSTOM.variant(
        title="ManiSkill",
        requires=("actions", "obs/agent/qpos"),
        action="actions",
        qpos="obs/agent/qpos",
        qvel="obs/agent/qvel",
        cameras="obs/sensor_data/*/rgb",
        reward="rewards",
        success="success",
        trim=True,  # its observations include the one after the last action
        robot="maniskill/{}",
        sidecar="{}.json",
        ignored=("terminated", "truncated"),
    ),
    "d4rl-kitchen": CUSTOM.variant(
        title="D4RL",
        requires=("actions=9", "observations", "terminals"),
        episode_ends=("terminals", "timeouts"),
        action="actions",
        qpos="observations[:9]",  # the arm, before the objects and perhaps the goal
        state="observations",
        reward="rewards",
        rate=12.5,  # 40 physics steps of 2 ms
        actions="relative",
        robot="d4rl/kitchen",
        note="It has only state, and an action of 1 is 2 rad/s there but 2 pi rad/s in our kitchen.",
    ),
    "umi-actions": _UMI.variant(requires=(*_UMI.requires, "data/action")),
    "umi": _UMI.variant(action=_UMI_POSES, action_offset=1),  # a hand-held gripper gets no commands
    "pusht": _REPLAY_BUFFER.variant(
        title="Diffusion Policy's Push-T",
        requires=(*_REPLAY_BUFFER.requires, "data/action=2", "data/state=5"),
        qpos="data/state[:2]",  # the agent, before the block
        state="data/state",
        units="other",  # pixels
        actions="absolute",
    ),
    "diffusion-policy": _REPLAY_BUFFER,
    "r3m": _PICKLE.variant(
        title="R3M",
        requires=("actions", "observations", "images"),
        qpos="observations[:actions]",  # as many numbers as the action, in both suites
        cameras="camera=images",
        state="observations",
    ),
    "hu": _PICKLE.variant(
        title="Hu",
        requires=("actions", "pixels", "states"),
        qpos=(),
        cameras="camera=pixels[-3:]",  # a stack of frames, channels first, with the newest last
        state="states",
    ),
}
