"""A trained run and its demonstrations become a second run, which survives a changed scene."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robotstack.core.config import override, to_plain
from robotstack.core.files import claim_output, read_jsonl, write_json, write_jsonl
from robotstack.core.messages import RobotstackError, notify, unknown_name, warn
from robotstack.core.robot import ImageSize
from robotstack.data.agreement import require_data_fits
from robotstack.data.dataset import Dataset
from robotstack.data.episode import seen_rows
from robotstack.policies import runs
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.checkpoint import load_policy, save_checkpoint
from robotstack.reporting.hardening_page import HARDENING_PAGE, CameraSection, write_hardening_page
from robotstack.training.augmentation import Augmenter
from robotstack.training.config import ImitationConfig
from robotstack.training.demonstrations import Demonstrations, data_identity, open_demonstrations
from robotstack.training.hardening import preview
from robotstack.training.hardening.camera_filter import CameraFilter, FallbackReason
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.hardening.feature_correction import learn_correctors
from robotstack.training.hardening.fitting import fit_filter
from robotstack.training.hardening.randomisation import FrameRandomiser
from robotstack.training.hardening.scene_filter import SceneFilter, SceneFilterConfig
from robotstack.training.pretrained import TRAINING_KEYS
from robotstack.training.recipes import make_config, train
from robotstack.vision.empty_scene import estimate_empty_scene, exposure
from robotstack.vision.frame_sample import FrameSample, KnownScene
from robotstack.vision.images import shrink, to_frame, to_image
from robotstack.vision.textures import open_picture, read_photographs

_FEW_EPISODES = 10
MIN_FRAMES = 20
MIN_SIDE = 16
MAX_PIXELS = 1080 * 1920


def harden(run: str | Path, data: Any, out: str | Path, **settings: Any) -> Path:
    """Write the hardened run, and return its folder. `run` is only read.

    `data` is the folder of the run's demonstrations, or several. `settings` are `HardenConfig`'s fields.
    """
    config = override(HardenConfig(), settings, "The settings")
    folder = Path(out).expanduser()
    source = runs.find_checkpoint(run, config.checkpoint)
    if folder.resolve().is_relative_to(source.run.resolve()):
        raise RobotstackError(
            f"{folder} is, or lies in, the run to harden, which never changes. Choose another."
        )
    _require_hardenable(source)
    cameras = source.info.cameras
    for camera in (*config.fixed, *config.moving):
        if camera not in cameras:
            raise unknown_name("camera", camera, cameras)
    folders = [data] if isinstance(data, str | Path) else data
    dataset = open_demonstrations([Path(each).expanduser() for each in folders], config.demos)
    _require_own_data(source, dataset)
    scenes = _read_empty_scenes(config.empty_scene, cameras)
    photographs = read_photographs(config.backgrounds)
    Accelerator(config.device)  # a GPU that is not there should show before minutes are spent
    lasting = replace(config, device="auto", checkpoint="auto", backgrounds=None, empty_scene=())
    pictures = (image.numpy().tobytes() for image in (photographs, *scenes.values()))
    identity = {
        "method": source.description.method,
        "hardened": source.fingerprint(),
        "data": data_identity(dataset),
        "settings": to_plain(lasting),
        "pictures": hashlib.sha256(b"".join(pictures)).hexdigest()[:16],
    }
    with claim_output(folder, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity):
        if runs.checkpoint_steps(folder):
            notify(f"{folder} is hardened already.")
            return folder
        policy = load_policy(source.folder, device="cpu")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            sections = _harden_policy(policy, source, dataset, config, scenes, photographs, folder)
        # With these, it can be trained further wherever it is copied.
        trained = {key: value for key, value in runs.read_run(source.run).items() if key in TRAINING_KEYS}
        write_json(folder / runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity | {"training": trained})
        write_hardening_page(folder / HARDENING_PAGE, str(source.run), sections)
        write_jsonl(folder / runs.METRICS_FILE, read_jsonl(source.run / runs.METRICS_FILE))  # for reports
        _save(policy, source, folder)
    return folder


def _harden_policy(
    policy: Policy,
    source: runs.Checkpoint,
    dataset: Demonstrations,
    config: HardenConfig,
    scenes: dict[str, Tensor],
    photographs: Tensor,
    folder: Path,
) -> list[CameraSection]:
    fixed: dict[str, FrameSample] = {}
    for camera in policy.info.cameras:
        sample = _fixed_frames(dataset, camera, config)
        if camera in scenes:
            scenes[camera] = _checked_scene(scenes[camera], sample, camera)
        if sample:  # the filter is given the policy's joints, and some policies have none
            fixed[camera] = replace(sample, qpos=sample.qpos[:, : len(policy.info.joint_names)])
    moving = tuple(camera for camera in policy.info.cameras if camera not in fixed)
    tunes = bool(moving and config.tune_steps) and isinstance(policy, ImitationPolicy)
    if moving and not tunes:
        reason = "it did not learn by imitation" if config.tune_steps else "--tune-steps is 0"
        problem = f"{', '.join(moving)} moves, and the policy is not tuned for that, since {reason}"
        if not fixed:
            raise RobotstackError(
                f"Nothing can be hardened: {problem}. If the camera is fixed, give --fixed."
            )
        warn(f"Not every camera is covered: {problem}.")
    if fixed and len(dataset) < _FEW_EPISODES:
        warn(f"With only {len(dataset)} episodes, the filter may hide an object that lies somewhere new.")

    filters, randomisers, sections = {}, {}, []
    for camera, sample in fixed.items():
        scene = scenes[camera] if camera in scenes else estimate_empty_scene(sample.frames)
        filters[camera] = fitted = fit_filter(camera, sample, scene, photographs, config.steps)
        reference = policy.reference_frames.get(camera)
        if reference is not None and fitted(reference, sample.qpos[0].numpy()).doubt is FallbackReason.MOVED:
            warn(f"{camera} shows another view in {dataset.path} than where the run began. Is this its data?")
        randomisers[camera] = FrameRandomiser(KnownScene(scene, sample.frames), photographs)
        shown = preview.comparisons(fitted, sample)
        sections.append(CameraSection(camera, "filtered", shown, to_frame(scene).numpy()))
    policy.derivation = runs.Derivation(str(source.run.resolve()), moving if tunes else ())
    if tunes:
        augmenter = Augmenter(_tune(policy, dataset, config, folder / ".tuning"), dataset, policy)
        sections += [
            CameraSection(name, "augmented", preview.augmented(augmenter, dataset, name)) for name in moving
        ]
    else:
        sections += [CameraSection(camera, "uncovered", []) for camera in moving]
    if filters:
        scene_filter = _add_scene_filter(policy, filters)
        if config.correct_steps != 0:
            correctors = learn_correctors(policy, scene_filter, dataset, randomisers, config)
            scene_filter.set_parts(filters, correctors)
    return sections


def _tune(policy: Policy, dataset: Demonstrations, settings: HardenConfig, scratch: Path) -> ImitationConfig:
    """Train the policy in place, with its run's settings, on the cameras that its `derivation` names.

    A moving camera has no empty scene, so the policy learns from its augmented frames instead.
    The encoder stays frozen. `scratch` is a folder that is deleted afterwards.
    """
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        save_checkpoint(scratch / "start", policy, runs.Progress())
        config = make_config(
            policy.method,
            init_from=scratch / "start",
            data=list(dict.fromkeys(dataset.folders)),
            out=scratch / "run",
            steps=settings.tune_steps,
            schedule="cosine",
            finetune=False,
            select_episodes=0,
            replay_demos=0,
            **{name: getattr(settings, name) for name in ("demos", "backgrounds", "seed", "device")},
        )
        policy.load_state_dict(load_policy(train(config), device="cpu").state_dict())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    assert isinstance(config, ImitationConfig)
    return config


def _add_scene_filter(policy: Policy, filters: dict[str, CameraFilter]) -> SceneFilter:
    """The filter knows frames as they were recorded, so it goes before the transforms that change those."""
    with torch.random.fork_rng(devices=[]):  # building it draws weights, which the fitted ones replace
        scene_filter = SceneFilter(SceneFilterConfig(tuple(filters)), policy)
    scene_filter.set_parts(filters, {})
    live = [transform for transform in policy.transform_list if transform.live_only]
    others = [transform for transform in policy.transform_list if not transform.live_only]
    policy.set_transforms([*live, scene_filter, *others])
    return scene_filter


def _fixed_frames(dataset: Dataset, camera: str, config: HardenConfig) -> FrameSample | None:
    """Return the frames of the camera's commonest view, or None if it moves."""
    if camera in config.moving:
        return None
    sample = FrameSample.read(dataset, camera)
    view = sample.fixed_view()
    if not view and sample.stands_still():
        notify(f"The camera {camera} stands still, but its view differs by episode, so it is not lined up.")
        return replace(sample, rearranged=True)
    if not view and camera in config.fixed:
        return sample
    notify(f"The camera {camera} {'is fixed' if view else 'moves, or most of what it sees does'}.")
    if not view:
        return None
    if others := sorted(set(sample.episodes.tolist()) - set(view)):
        names = [dataset[position].path.name for position in others]
        warn(
            f"The camera {camera} was bumped during the recording: {len(names)} episodes, from {names[0]} to "
            f"{names[-1]}, show another view than {dataset[view[0]].path.name}. The filter learns from the "
            f"{len(view)} with that one's view, and lines every frame up with it."
        )
    return sample.of_episodes(view)


def _checked_scene(scene: Tensor, sample: FrameSample | None, camera: str) -> Tensor:
    """Return the user's picture, at the frames' exposure."""
    if sample is None:
        raise RobotstackError(
            f"{camera} moves, so it has no empty scene. Leave its picture out, or give --fixed."
        )
    typical = to_image(sample.frames[:: max(1, len(sample.frames) // 15)].median(0).values)
    scene = (scene / exposure(scene, typical)).clamp(0, 1)
    differing = ((shrink(scene) - shrink(typical)).abs().amax(0) > 0.08).float().mean()
    if differing > 0.25:
        raise RobotstackError(
            f"The picture of {camera}'s empty scene differs from the demonstrations in {differing:.0%} of "
            "its pixels. Take it with that camera, in the same place and light, or leave it out."
        )
    return scene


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


def _require_own_data(source: runs.Checkpoint, dataset: Dataset) -> None:
    require_data_fits(
        source.info.signature,
        replace(dataset.signature, source=None),  # a conversion would not make other data the run's
        f"{dataset.path} is not the data of {source.run}",
        "Give the demonstrations that it was trained on.",
    )
    cameras = tuple(source.info.cameras)
    counts = [len(seen_rows(episode, cameras)) for episode in dataset]
    if 0 in counts:
        raise RobotstackError(
            f"{dataset[counts.index(0)].path} has no row with a frame from every camera. Move it away."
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
