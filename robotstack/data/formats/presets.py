"""The layouts that are known by name. To know another, add it to this table."""

from dataclasses import dataclass, replace

from robotstack.data.episode import UNKNOWN_ROBOT
from robotstack.data.formats import lerobot
from robotstack.data.formats.mapping import DatasetMapping
from robotstack.data.formats.raw import RawEpisode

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


@dataclass(frozen=True)
class Preset:
    title: str
    mapping: DatasetMapping
    """An array that it names may be absent, unless `requires` names it too."""
    requires: tuple[str, ...] = ()
    """The arrays and attributes that mark it. `name=value` also gives a value, or an array's width."""
    robot: str = UNKNOWN_ROBOT
    """The name in the episodes' spec. `{}` stands for the environment that the file names."""
    opencv: bool = False
    """Its recorder hands RGB to OpenCV's encoder, which expects BGR, and pads the result to one length."""
    sidecar: str | None = None
    """A JSON file of further attributes, from the episode's folder. `{}` stands for its file's stem."""
    ignored: tuple[str, ...] = ()
    """Arrays that only repeat what is read, and so are not reported as left out."""
    stated: tuple[str, ...] = ()
    """The settings that its files or its definition state, and so are not reported as assumptions."""
    note: str | None = None

    def fits(self, raw: RawEpisode) -> bool:
        return all(_holds(raw, *condition.split("=")) for condition in self.requires)


def _holds(raw: RawEpisode, pattern: str, wanted: str | None = None) -> bool:
    found = [raw.arrays[key].shape[-1:] for key in raw.find(pattern)]
    if wanted is None:
        return bool(found) or raw.value(pattern) is not None
    return str(found[0][0] if found and found[0] else raw.value(pattern)) == wanted


def _variant(base: Preset, title: str, mapping: DatasetMapping, *requires: str) -> Preset:
    return replace(base, title=title, mapping=base.mapping | mapping, requires=base.requires + requires)


_COMMON = DatasetMapping(cameras=("**",), orientation="upright", task_key=_TASK_KEYS)
_USUAL = _COMMON | DatasetMapping(colours="rgb", units="radians")
CUSTOM = Preset("your mapping", _USUAL)

_ALOHA = Preset(
    "ALOHA",
    _USUAL
    | DatasetMapping(
        action=("action",),
        qpos=("observations/qpos",),
        cameras=("observations/images/**|**",),
        qvel=("observations/qvel",),
        effort=("observations/effort",),
        base_action=("base_action",),
        intervention=("intervention",),
        rate=ALOHA_RATE_HZ,
        actions="absolute",
    ),
    requires=("action", "observations/qpos"),
    opencv=True,
    sidecar="instructions.json",
    ignored=("compress_len",),
)
_ROBOMIMIC = Preset(
    "robomimic",
    _USUAL
    | DatasetMapping(
        action=("actions",),
        qpos=tuple(
            f"obs/robot{n}_{part}" for n in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")
        ),
        cameras=("obs/**",),
        state=("states",),
        reward=("rewards",),
        actions="relative",
    ),
    requires=("actions", "env_args.env_name|env_args.type|obs/robot0_eef_pos|model_file"),
    robot="robomimic/{}",
    ignored=("dones",),
)
_LIBERO = replace(
    _variant(
        _ROBOMIMIC,
        "LIBERO",
        DatasetMapping(qpos=("obs/joint_states", "obs/gripper_states"), rate=20, orientation="upside-down"),
    ),
    requires=("actions", "obs/joint_states", "obs/gripper_states"),
    robot="libero",
)
_LEROBOT = Preset(
    "LeRobot",
    _COMMON
    | DatasetMapping(
        **{ours: (theirs,) for ours, theirs in lerobot.FEATURES.items()}  # type: ignore[arg-type]
    )
    | DatasetMapping(
        action=("action|actions",),  # the second names are openpi's
        qpos=("observation.state|state",),
        qvel=("extra.qvel|observation.velocity",),
        effort=("extra.effort|observation.effort",),
        state=("extra.state|observation.environment_state",),
    ),
    requires=("codebase_version",),
    ignored=("timestamp", "frame_index", "episode_index", "task_index", "index", "next.done"),
)
_EXPORT = replace(
    _variant(_LEROBOT, "LeRobot", DatasetMapping(colours="rgb", units="radians"), lerobot.EXPORT_MARK),
    stated=("colours", "units", "actions"),
)
_RECORDED_BY_LEADERS = DatasetMapping(
    action=("master/joint_position|master/joint_position_*",),
    qpos=("puppet/joint_position|puppet/joint_position_*",),
    cameras=("observations/rgb_images/*",),
    units="radians",
    actions="absolute",
)

# The first that fits is taken, so a variant stands before its base.
PRESETS = {
    "robotstack-clamped": _variant(
        _EXPORT,
        "LeRobot",
        DatasetMapping(action=(lerobot.REQUESTED_ACTION,), applied_action=("action",)),
        lerobot.REQUESTED_ACTION,
    ),
    "robotstack-export": _EXPORT,
    "droid": _variant(
        _LEROBOT,
        "LeRobot with DROID's names",
        DatasetMapping(qpos=("joint_position", "gripper_position")),
        "joint_position",
        "gripper_position",
    ),
    "lerobot": _LEROBOT,
    "aloha": _ALOHA,
    # Its files cannot be told from ALOHA's, so it is only taken by name.
    "agilex": _variant(_ALOHA, "AgileX", DatasetMapping(rate=30)),
    "robotwin": Preset(
        "RoboTwin",
        _USUAL
        | DatasetMapping(
            action=("joint_action/vector",),
            qpos=("joint_action/vector",),
            cameras=("observation/*/rgb", "*_rgb"),
            action_offset=1,
            actions="absolute",
        ),
        requires=("joint_action/vector",),
        opencv=True,
        sidecar="../instructions/{}.json",
    ),
    "robomind": Preset(
        "RoboMIND",
        _COMMON | _RECORDED_BY_LEADERS,
        requires=("master/joint_position*", "puppet/joint_position*"),
    ),
    "libero-upright": _variant(
        _LIBERO, "LIBERO", DatasetMapping(orientation="upright"), "macros_image_convention=opencv"
    ),
    "libero": _LIBERO,
    "isaaclab": replace(
        _variant(
            _ROBOMIMIC,
            "Isaac Lab",
            DatasetMapping(
                qpos=("obs/joint_pos|obs/robot_joint_pos|states/articulation/robot/joint_position",),
                qvel=("obs/joint_vel",),
            ),
            "env_args.type=2",
            "obs/joint_pos|obs/robot_joint_pos|states/articulation/robot/joint_position",
        ),
        robot="isaaclab/{}",
    ),
    "robomimic": _ROBOMIMIC,
    "maniskill": Preset(
        "ManiSkill",
        _USUAL
        | DatasetMapping(
            action=("actions",),
            qpos=("obs/agent/qpos",),
            qvel=("obs/agent/qvel",),
            cameras=("obs/sensor_data/*/rgb",),
            reward=("rewards",),
            success=("success",),
            trim=True,  # its observations include the one after the last action
        ),
        requires=("actions", "obs/agent/qpos"),
        robot="maniskill/{}",
        sidecar="{}.json",
        ignored=("terminated", "truncated"),
    ),
    "d4rl-kitchen": Preset(
        "D4RL",
        _USUAL
        | DatasetMapping(
            episode_ends=("terminals", "timeouts"),
            action=("actions",),
            qpos=("observations[:9]",),  # the arm, before the objects and perhaps the goal
            state=("observations",),
            reward=("rewards",),
            rate=12.5,  # 40 physics steps of 2 ms
            actions="relative",
        ),
        requires=("actions=9", "observations", "terminals"),
        robot="d4rl/kitchen",
        note="It has only state, and an action of 1 is 2 rad/s there but 2 pi rad/s in our kitchen.",
    ),
    "r3m": Preset(
        "R3M",
        _COMMON
        | DatasetMapping(
            action=("actions",),
            qpos=("observations[:actions]",),  # as many numbers as the action, in both suites
            cameras=("camera=images",),
            state=("observations",),
            reward=("rewards",),
            units="radians",
            actions="relative",
        ),
        requires=("actions", "observations", "images"),
    ),
    "hu": Preset(
        "Hu",
        _COMMON
        | DatasetMapping(
            action=("actions",),
            qpos=(),
            cameras=("camera=pixels[-3:]",),  # a stack of frames, channels first, with the newest last
            state=("states",),
            reward=("rewards",),
            units="radians",
            actions="relative",
        ),
        requires=("actions", "pixels", "states"),
    ),
}
