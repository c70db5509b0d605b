"""This module warns when a simulator shows a policy another picture than the one that it learned from."""

import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.runtime.pool import FirstFrames, Pool
from robotstack.sim.taskfile.loading import with_changes

# Blocks average out JPEG's noise and the drivers' different edges, and keep changes of light and place.
_BLOCK = 8  # pixels a side
_CHANGED_LEVEL = 8.0  # of 255
_CHANGED_FRACTION = 0.02


def _changed_fraction(one: np.ndarray, other: np.ndarray) -> float:
    """Return the fraction of two frames' area in which they visibly differ."""
    rows, columns = (side // _BLOCK for side in one.shape[:2])
    difference = (one.astype(np.float32) - other)[: rows * _BLOCK, : columns * _BLOCK]
    blocks = difference.reshape(rows, _BLOCK, columns, _BLOCK, 3).mean(axis=(1, 3))
    return float((np.abs(blocks).max(axis=2) > _CHANGED_LEVEL).mean())


def scene_warnings(runner: PolicyRunner, spec: RobotSpec, pool: Pool) -> list[str]:
    if (policy := runner.remote or runner.policy) is None:
        return []
    info, warnings = policy.info, []
    if info.spec is None or not info.spec.simulated:
        return [f"The policy's data names no simulator, so nothing shows that it looked like {spec.name}."]
    for name, then, now in [
        ("task", info.spec.name, spec.name),
        ("protocol", info.spec.protocol, spec.protocol),
        ("render quality", info.spec.quality, spec.quality),
    ]:
        if then != now:
            warnings.append(
                with_changes(f"The policy was trained with the {name} {then}, and is evaluated with {now}.")
            )
    if info.scene is None or info.reference_seed is None or not policy.reference_frames:
        return warnings
    try:
        env_config = EnvConfig.of(info.spec.name, **info.scene)
        today = pool.call(FirstFrames(env_config, info.reference_seed, tuple(info.cameras)))
    except RobotstackError as error:
        return [*warnings, f"The policy's reference frame cannot be rendered again: {error}"]
    for camera, frame in policy.reference_frames.items():
        changed = _changed_fraction(frame, today[camera]) if frame.shape == today[camera].shape else 1.0
        if changed > _CHANGED_FRACTION:
            stored = ", ".join(f"{name} {version}" for name, version in info.versions.items())
            warnings.append(
                f"The simulator no longer renders the policy's reference frame: {changed:.0%} of {camera}'s "
                f"image has changed. Install the versions that made it ({stored}), or record and train again."
            )
    return warnings
