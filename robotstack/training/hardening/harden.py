"""A trained run and its demonstrations become a second run, which survives a changed scene."""

import hashlib
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from robotstack.core.config import override, to_plain
from robotstack.core.files import claim_output, read_jsonl, write_jsonl
from robotstack.core.messages import RobotstackError, notify, only_progress, unknown_name, warn
from robotstack.core.robot import ImageSize
from robotstack.core.stamps import require_unchanged
from robotstack.data.agreement import require_data_fits
from robotstack.data.episode import Episode, episode_key, seen_rows
from robotstack.policies import runs
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.checkpoint import load_policy, save_checkpoint
from robotstack.reporting.hardening_page import HARDENING_PAGE, write_hardening_page
from robotstack.training.config import ImitationConfig
from robotstack.training.demonstrations import (
    Demonstrations,
    data_identity,
    data_stamps,
    is_from_rig,
    require_learnable,
)
from robotstack.training.hardening.cameras import Camera, look_at_camera
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.hardening.treatments import choose_treatments
from robotstack.training.pretrained import TRAINING_KEYS
from robotstack.training.recipes import make_config, train
from robotstack.training.run_recipe import HARDEN, write_recipe
from robotstack.training.source_data import open_source_data, sampling_settings
from robotstack.training.validation import Split, draw_split
from robotstack.vision.images import to_image
from robotstack.vision.textures import open_picture, read_photographs

MIN_EPISODES, MIN_FRAMES = 3, 20
MIN_SIDE = 16
MAX_PIXELS = 1080 * 1920
_HELD_OUT = 0.1
_AUGMENTED_FRAMES = 4000  # a camera; encoding them is most of the time that hardening takes


def harden(run: str | Path, data: Any, out: str | Path, **settings: Any) -> Path:
    """Write the hardened run, and return its folder. `run` is only read.

    `data` is the folder of the run's demonstrations, or several, or None for those that the run names.
    `settings` are `HardenConfig`'s fields.
    """
    config = override(HardenConfig(), settings, "The settings")
    folder = Path(out).expanduser()
    source = runs.find_checkpoint(run, config.checkpoint)
    _require_hardenable(source)
    for name in (*config.fixed, *config.moving):
        if name not in source.info.cameras:
            raise unknown_name("camera", name, source.info.cameras)
    given = [data] if isinstance(data, str | Path) else data or ()
    stored = runs.read_run(folder)
    began_with = None if "stamps" in stored else stored.get("data")
    dataset, count = open_source_data(source, given, config.demos, config, folder, began_with)
    recipe = to_plain(config) | vars(dataset.choice) | {"demos": count, "checkpoint": "auto"}
    recipe, opened = recipe | {"data": [*dict.fromkeys(dataset.folders)]}, data_identity(dataset)
    dataset, count = _of_one_scene(dataset, count, source)
    record = {key: value for key, value in runs.training_record(source).items() if key in TRAINING_KEYS}
    keys = set(record.get("split", {}).get("trained", ()))
    if not given and keys and keys.isdisjoint(map(episode_key, dataset)):
        raise RobotstackError(
            f"{dataset.path} holds none of the episodes of {source.run}. Give its demonstrations with --data."
        )
    _require_own_data(source, dataset)
    scenes = _read_empty_scenes(config.empty_scene, source.info.cameras)
    photographs = read_photographs(config.backgrounds)
    accelerator = Accelerator(config.device)  # a GPU that is not there should show before minutes are spent
    lasting = replace(config, device="auto", checkpoint="auto", backgrounds=None, empty_scene=())
    pictures = (image.numpy().tobytes() for image in (photographs, *scenes.values()))
    identity = {
        "method": source.description.method,
        "hardened": source.fingerprint(),
        "data": data_identity(dataset),
        "settings": {
            name: value for name, value in to_plain(lasting).items() if name not in vars(config.choice)
        },
        "pictures": hashlib.sha256(b"".join(pictures)).hexdigest()[:16],
    }
    with claim_output(folder, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity):
        stamps = source.stamps() | data_stamps(dataset)
        if runs.checkpoint_steps(folder):
            require_unchanged(folder, runs.read_run(folder).get("stamps", {}), stamps)
            notify(f"{folder} is hardened already.")
            return folder
        require_learnable(dataset)
        split, unseen = _held_out(dataset, record, config.seed)
        policy = load_policy(source.folder, device=config.device)
        policy.derivation = runs.Derivation(str(source.run.resolve()), ())
        with accelerator.seeded(config.seed), memory_advice("Choose another --device."):
            cameras = [
                look_at_camera(name, policy, dataset, config, scenes.get(name), photographs)
                for name in policy.info.cameras
            ]
            tunes = _tunes(policy, cameras, config)
            for camera in cameras:
                camera.learn_filter(split.held_out, config.steps)
            tuning = record | {"split": split.to_plain(dataset)}
            tune = (
                partial(_tuned, source, tuning, dataset, count, config, folder / ".tuning") if tunes else None
            )
            policy, evidence = choose_treatments(
                policy, cameras, dataset, split.held_out, unseen, tune, config
            )
        for section in evidence.cameras:
            notify(section.verdict)
        # With `training`, it can be trained further wherever it is copied.
        learned = Split(unseen, split.trained.union(record.get("split", {}).get("trained", ())))
        content = (
            identity
            | {"training": record, "stamps": stamps}
            | ({"split": learned.to_plain(dataset)} if "split" in record else {})
        )
        runs.write_run(folder, content)
        write_recipe(folder, HARDEN, recipe, opened, source.as_origin())
        write_hardening_page(folder / HARDENING_PAGE, source.run.resolve().name, evidence)
        write_jsonl(folder / runs.METRICS_FILE, read_jsonl(source.run / runs.METRICS_FILE))  # for reports
        _save(policy, source, folder)
    return folder


def _of_one_scene(
    dataset: Demonstrations, count: int | None, source: runs.Checkpoint
) -> tuple[Demonstrations, int | None]:
    """A filter knows one scene, so of a rig and its simulated twin it learns the rig's."""
    real: dict[Path, list[Episode]] = {}
    for folder, episode in zip(dataset.folders, dataset, strict=True):
        if is_from_rig(episode):
            real.setdefault(folder, []).append(episode)
    if not (real and dataset.spec and dataset.spec.simulated):
        return dataset, count
    others = ", ".join(str(folder) for folder in dict.fromkeys(dataset.folders) if folder not in real)
    notify(f"Hardening learns the real robot's scene, and leaves out the simulated episodes of {others}.")
    kept = Demonstrations(real, dataset.choice, source.info.cameras)
    return kept, count and sum(episode.intervention is None for episode in kept)


def _held_out(dataset: Demonstrations, record: dict[str, Any], seed: int) -> tuple[Split, tuple[int, ...]]:
    """Return the episodes to check on, and those of them that the run itself never learned from."""
    known = "split" in record or "data" in record
    unseen = draw_split(dataset, _HELD_OUT, seed, record).held_out if known else ()
    drawn = draw_split(dataset, _HELD_OUT, seed, {}).held_out or (len(dataset) - 1,)
    held_out = sorted([*dict.fromkeys((*unseen, *drawn))][: max(len(unseen), len(drawn))])
    trained = frozenset(episode_key(each) for at, each in enumerate(dataset) if at not in held_out)
    return Split(tuple(held_out), trained), unseen


def _tunes(policy: Policy, cameras: list[Camera], config: HardenConfig) -> bool:
    if config.tune_steps and isinstance(policy, ImitationPolicy):
        return True
    if moving := [camera.name for camera in cameras if camera.view is None]:
        reason = "it did not learn by imitation" if config.tune_steps else "--tune-steps is 0"
        problem = f"{', '.join(moving)} moves, and the policy is not tuned for that, since {reason}"
        if len(moving) == len(cameras):
            raise RobotstackError(
                f"Nothing can be hardened: {problem}. If the camera is fixed, give --fixed."
            )
        warn(f"Not every camera is covered: {problem}.")
    return False


def _tuned(
    source: runs.Checkpoint,
    record: dict[str, Any],
    dataset: Demonstrations,
    count: int | None,
    settings: HardenConfig,
    scratch: Path,
    cameras: tuple[str, ...],
) -> Policy:
    """Return the policy, trained further with its run's settings on these cameras' augmented frames.

    The encoder stays frozen, and `record` names the episodes to leave out. `scratch` is deleted afterwards.
    """
    shutil.rmtree(scratch, ignore_errors=True)
    policy = load_policy(source.folder, device=settings.device)
    policy.derivation = runs.Derivation(str(source.run.resolve()), cameras)
    try:
        save_checkpoint(scratch / "start", policy, runs.Progress())
        runs.write_run(scratch / "start", {"training": record})
        folders, trained = list(dict.fromkeys(dataset.folders)), record.get("config", {})
        config = make_config(
            policy.method,
            init_from=scratch / "start",
            data=folders,
            out=scratch / "run",
            steps=settings.tune_steps,
            schedule="cosine",
            finetune=False,
            validation=_HELD_OUT,
            select_episodes=0,
            replay_demos=0,
            demos=count,
            **sampling_settings(trained, dataset),
            **vars(dataset.choice.accepted()),
            **{name: getattr(settings, name) for name in ("backgrounds", "seed", "device")},
        )
        assert isinstance(config, ImitationConfig)
        frames = sum(len(seen_rows(episode, cameras)) for episode in dataset)
        if config.augmented_views * frames > _AUGMENTED_FRAMES:
            config = replace(config, cached_views=max(1, _AUGMENTED_FRAMES // frames))
        notify(f"Trying augmentation for {', '.join(cameras)}.")
        with only_progress():
            policy.load_state_dict(load_policy(train(config), device="cpu").state_dict())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return policy


def _save(policy: Policy, source: runs.Checkpoint, folder: Path) -> None:
    assert policy.encoder
    # A checkpoint tells from this whether the encoder was fine-tuned.
    policy.encoder.set_trainable(source.description.finetuned, policy.feature)
    progress = runs.Progress(source.description.progress.step)
    checkpoint = runs.checkpoint_folder(folder, progress.step)
    save_checkpoint(checkpoint, policy, progress, frozen_encoder=source.folder / runs.ENCODER_FILE)


def _require_hardenable(source: runs.Checkpoint) -> None:
    cameras = source.info.cameras
    if not cameras:
        raise RobotstackError(
            f"{source.run} sees no images, only the simulator's state, so a changed scene cannot mislead it. "
            "Harden a run that has a vision encoder."
        )
    if derivation := source.description.derivation:
        raise RobotstackError(f"{source.run} is hardened already. Give its plain run, {derivation.source}.")
    for camera, (height, width) in cameras.items():
        if min(height, width) < MIN_SIDE or height * width > MAX_PIXELS:
            raise RobotstackError(
                f"{source.run} sees {camera} at {height} x {width}. Hardening takes frames from "
                f"{MIN_SIDE} x {MIN_SIDE} to 1080 x 1920, so train at a size in between."
            )


def _require_own_data(source: runs.Checkpoint, dataset: Demonstrations) -> None:
    twins = source.info.spec and source.info.spec.simulated and is_from_rig(dataset.reference)
    require_data_fits(
        source.info.signature,
        replace(dataset.signature, source=None),  # a conversion would not make other data the run's
        f"{dataset.path} is not the data of {source.run}",
        "Give the demonstrations that it was trained on.",
        ignoring=("task", "protocol") if twins else (),
    )
    cameras = tuple(source.info.cameras)
    counts = [len(seen_rows(episode, cameras)) for episode in dataset]
    if 0 in counts:
        raise RobotstackError(
            f"{dataset[counts.index(0)].path} has no row with a frame from every camera. Move it away."
        )
    if len(dataset) < MIN_EPISODES:
        raise RobotstackError(
            f"{dataset.path} has too few episodes: {len(dataset)}, where hardening needs {MIN_EPISODES}, "
            "so that it can check its work on one that it did not learn from. Record more."
        )
    if sum(counts) < MIN_FRAMES:
        raise RobotstackError(
            f"{dataset.path} has too few frames: {sum(counts)}, where hardening needs at least {MIN_FRAMES}. "
            "Record more episodes."
        )


def _read_empty_scenes(words: tuple[str, ...], cameras: dict[str, ImageSize]) -> dict[str, Tensor]:
    """Read words such as `top=empty.png`. For a policy with one camera, the file alone will do."""
    scenes = {}
    for word in words:
        camera, _, file = word.partition("=")
        if not file or Path(word).expanduser().is_file():
            if len(cameras) > 1:
                raise RobotstackError(
                    f"--empty-scene {word} names no camera. Write CAMERA=FILE, for {' or '.join(cameras)}."
                )
            camera, file = next(iter(cameras)), word
        if camera not in cameras:
            raise unknown_name("camera", camera, cameras)
        if camera in scenes:
            raise RobotstackError(f"--empty-scene has two pictures for {camera}. Give one.")
        picture, (height, width) = open_picture(Path(file).expanduser()), cameras[camera]
        if abs(picture.width / picture.height - width / height) > 0.02:
            raise RobotstackError(
                f"{file} is {picture.height} x {picture.width}, which is not the shape of {camera}'s frames, "
                f"{height} x {width}. Take the picture of the empty scene with that camera."
            )
        scenes[camera] = to_image(np.asarray(picture.resize((width, height), Image.Resampling.BOX)))
    return scenes
