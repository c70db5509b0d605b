"""This module works out where an agent will learn, and refuses what cannot work before it writes."""

import dataclasses

from robotstack.core.errors import RobotstackError
from robotstack.core.files import versions
from robotstack.core.registry import METHODS
from robotstack.core.seeds import SELECTION_SEED
from robotstack.data.dataset import Dataset
from robotstack.data.episode import seen_rows
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import EnvConfig, env_for
from robotstack.runtime.jobs import ReadSpec, StateSize
from robotstack.runtime.pool import Pool
from robotstack.training.config import STATE
from robotstack.training.demonstrations import describe_policy
from robotstack.training.rl.config import DemonstrationRewardConfig, TaskRewardConfig


def from_task(config: TaskRewardConfig, pool: Pool) -> tuple[EnvConfig, PolicyInfo]:
    if config.robot is None:
        raise RobotstackError(
            f"{METHODS[config.method].title} needs a simulated task. "
            "Give one, such as --robot metaworld/door-open."
        )
    from_state = config.encoder == STATE
    options = {"protocol": config.protocol, "image_size": config.image_size, "quality": config.quality}
    scene = EnvConfig.of(config.robot, **options, state=from_state)
    spec = pool.call(ReadSpec(scene))
    if not spec.has_reward:
        raise RobotstackError(
            f"{spec.name} gives no reward. Choose another task, or a method that learns from demonstrations."
        )
    cameras = () if from_state else tuple(dict.fromkeys(config.cameras or spec.default_cameras))
    spec.check_cameras(cameras)
    return scene, PolicyInfo(
        cameras={camera: spec.cameras[camera] for camera in cameras},
        joint_names=() if from_state else spec.joint_names,
        action_names=spec.action_names,
        rate_hz=spec.rate_hz,
        state_size=pool.call(StateSize(scene)) if from_state else 0,
        spec=spec,
        scene=scene.stored_options(),
        reference_seed=SELECTION_SEED,
        versions=versions(*scene.packages, "torch", "timm"),
    )


def from_demonstrations(
    config: DemonstrationRewardConfig, dataset: Dataset, pool: Pool
) -> tuple[EnvConfig, PolicyInfo]:
    info = describe_policy(dataset, config, proprioception=config.encoder != STATE)
    for episode in dataset:
        if len(seen_rows(episode, tuple(info.cameras))) < len(episode):
            raise RobotstackError(
                f"{episode.path} lacks frames on some rows, and {METHODS[config.method].title} "
                "compares them all. Record with --frame-every 1."
            )
    scene = env_for(info, config.robot, protocol=config.protocol)
    spec = pool.call(ReadSpec(scene))
    info.require_fit(spec)
    return scene, dataclasses.replace(
        info, spec=spec, scene=scene.stored_options(), reference_seed=SELECTION_SEED
    )
