"""What only the simulators and libraries can tell about a plan: names that they lack, and its disk."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import warn
from robotstack.core.robot import RobotSpec
from robotstack.encoders.catalogue import catalogue
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.jobs import ReadSpec
from robotstack.runtime.pool import Pool
from robotstack.studies.jobs import Job
from robotstack.studies.plan import Plan
from robotstack.training.recipes import find_method, make_config

# Rough sizes in bytes, for an estimate.
_JPEG_PIXEL, _ROW, _EVALUATION = 0.45, 3e3, 5e4
_ENCODER, _LARGE_ENCODER = 1e8, 3.5e8
_PIXELS_A_TOKEN = 16 * 16


def check_plan(plan: Plan) -> dict[EnvConfig, RobotSpec]:
    """Returns the spec of each scene."""
    for name in plan.study.encoders:
        if name.startswith(("timm:", "scratch:")):
            from robotstack.encoders.factory import named_config

            named_config(name)
    scenes = list(dict.fromkeys(source.scene for _, source in plan.sources if source.scene))
    with Pool() as pool:
        specs = dict(zip(scenes, pool.run(map(ReadSpec, scenes)), strict=True))
    for _, source in plan.sources:
        if source.scene:
            spec = specs[source.scene]
            spec.check_cameras(source.cameras or ())
            if not (spec.success_rule or spec.has_reward):
                raise RobotstackError(
                    f"{spec.name} tells neither success nor reward, so no policy can be scored on it. "
                    "Give its spec a success_rule."
                )
    for config in plan.probe_configs:
        try:
            config.require_data()
        except RobotstackError as error:
            warn(f"{error} Until then its jobs will fail, and the others will run.")
    return specs


def disk_needs(plan: Plan, specs: Mapping[EnvConfig, RobotSpec], jobs: Collection[Job]) -> Counter[str]:
    """About how many bytes these jobs add, by what they hold."""
    shapes = {}  # of one episode, by where it lies: its frames' count and their pixels
    for _, source in plan.sources:
        if source.folder:
            first = source.episodes[0]
            rows, sizes = (
                len(first.frame_rows),
                [first.image_size(c) for c in source.cameras or first.cameras],
            )
        else:
            assert source.scene
            spec = specs[source.scene]
            rows = -(-spec.episode_steps // source.frame_every)
            sizes = [spec.cameras[camera] for camera in source.cameras or spec.default_cameras]
        pixels = sum(height * width for height, width in sizes)
        shapes[str(source.folder or source.key)] = rows, len(sizes), pixels, len(source.episodes)
    needs: Counter[str] = Counter()
    frozen, buffer = {}, 0
    for job in jobs:
        recipe = job.settings.get("recipe", {})
        row = catalogue().get(recipe.get("encoder", ""))
        width = row.size if row else 768
        weights = _ENCODER if row and "base" not in row.architecture else _LARGE_ENCODER
        rows, cameras, pixels, held = shapes.get(
            job.settings.get("folder") or job.settings.get("recording", ""), (0, 1, 0, 0)
        )
        if job.kind == "record":
            needs["episodes"] += int(job.settings["episodes"] * rows * (pixels * _JPEG_PIXEL + _ROW))
        elif job.kind == "encode":
            settings: Any = make_config(**recipe)
            # BC's settings choose its feature, and every other method has its own.
            tokens = find_method(settings.method).feature == "tokens" or getattr(
                settings.model, "token_width", None
            )
            values = pixels / _PIXELS_A_TOKEN * 2 if tokens else cameras * 4
            views = settings.augmented_views or 1
            needs["features"] += int((recipe["demos"] or held) * rows * values * width * views)
        elif job.kind == "harden":
            needs["runs"] += int(make_config(**plan.jobs[job.needs[0]].settings["recipe"]).checkpoint_bytes)
        elif job.kind == "train":
            config = make_config(**recipe)
            head = config.checkpoint_bytes
            keeps_best = config.selects_best or bool(getattr(config, "validation", 0))
            copies = 1 + keeps_best + (config.steps // config.keep_every if config.keep_every else 0)
            trained = head + 3 * weights if config.finetune else head  # with Adam's two moments
            needs["runs"] += int(copies * trained)
            frozen[config.encoder] = weights
            buffer = max(buffer, config.replay_size * width * 2)
        else:
            needs["results"] += int(_EVALUATION)
    needs["runs"] += int(sum(frozen.values()))
    needs["a replay buffer for each job in progress"] = buffer
    return +needs
