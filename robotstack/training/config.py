"""This module holds the settings that all methods share, and the imitation trainer's. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import tyro

from robotstack.core.config import Between, Bounded, Count, NonNegative, from_plain
from robotstack.core.messages import RobotstackError
from robotstack.core.registry import ENCODERS, METHODS, TRANSFORMS
from robotstack.core.seeds import Seed
from robotstack.core.stamps import Stamps, file_stamps, policy_stamps, scene_stamps
from robotstack.data.episode import Flaw
from robotstack.encoders.catalogue import check_encoder_name, is_pretrained
from robotstack.encoders.config import MAX_BLUR, MAX_SIDE, split_prefix
from robotstack.encoders.text import DEFAULT_TEXT_ENCODER, check_text_encoder_name
from robotstack.sim.catalogue import find_task, is_task

STATE = "state"
"""In place of an encoder's name: the simulator's privileged state, and no images."""
REPLAYED_DEMONSTRATIONS = 3
MAX_STEPS, MAX_LAYERS, MAX_CHUNK = 1_000_000_000, 64, 10_000
_HARDWARE_SETTINGS = ("device", "eager", "compile", "workers")
_OUTPUT_SETTINGS = ("log_every", "track", "checkpoint_every", "keep_every")

BatchSize = Annotated[int, Between(1, 65_536)]
Width = Annotated[int, Between(1, 16_384)]
Layers = Annotated[int, Between(1, MAX_LAYERS)]
ChunkLength = Annotated[int, Between(1, MAX_CHUNK)]
Episodes = Annotated[int, Between(0, 100_000)]
Pixels = Annotated[int, Between(0, 1024)]
Decay = Annotated[float, Between(0, 0.99999)]
Switch = Annotated[bool, tyro.conf.FlagConversionOff]
"""On the command line, a switch is followed by True or False."""
_Fraction = Annotated[float, Between(0, 0.9)]
_InputSide = Annotated[int, Between(32, MAX_SIDE)]  # pixels, from one token of a ResNet up


@dataclass(frozen=True, kw_only=True)
class RunConfig(Bounded):
    """Every kind of training has these. A method's subclass adds `model`, its policy's config."""

    method: ClassVar[str]
    RESUMABLE: ClassVar[frozenset[str]] = frozenset({"out", "steps", *_HARDWARE_SETTINGS, *_OUTPUT_SETTINGS})
    """Settings that may change when a run is continued."""
    LOOP: ClassVar[str]
    """`module:function`, which takes the config and trains. It is imported late, since it needs torch."""
    NEEDS: ClassVar[frozenset[str]] = frozenset()
    """Any of `demonstrations`, `every frame` (of them), `simulator` and `reward`."""

    out: Path | None = None
    """The run's folder. The same command continues a run that was interrupted."""
    encoder: str = "resnet18"
    """A name from `robotstack list encoders`, timm:NAME, hf:REPO, or `state` for privileged state."""
    weights: str | None = None
    """A local file of the encoder's weights, in place of the download."""
    finetune: bool = False
    """Train the encoder too."""
    input_size: tuple[_InputSide, _InputSide] | None = None
    """Resize whole frames to this height and width for the encoder, and count `blur` in those pixels."""
    blur: Annotated[float, Between(0, MAX_BLUR)] = 0.0
    """Blur frames by this many pixels, so that a frozen encoder's features vary smoothly with position."""
    token_stride: Annotated[int, Between(1, MAX_SIDE)] | None = None
    """Take tokens from the encoder's last stage with at most so many pixels between them, such as 16."""
    match_jpeg: bool = True
    """If a frozen encoder learns from JPEG frames, compress those that it later acts on as well."""
    robot: str | None = None
    """The simulated task. By default, that of the data."""
    protocol: str | None = None
    """Whose preprocessing and rollouts to follow. By default, the data's or the task's."""
    cameras: tuple[str, ...] | None = None
    """The cameras that the policy sees. By default, all of the data's."""
    seed: Seed = 0
    """For the initial weights, the batches and the noise."""
    steps: Annotated[int, Between(1, MAX_STEPS)] = 3000
    """Updates. A larger number continues a finished run."""
    device: str = "auto"
    """auto (a GPU where there is one), cpu, cuda or cuda:N."""
    eager: bool = False
    """On a GPU, run plain float32 PyTorch: no bf16, CUDA graph or compilation."""
    compile: Literal["auto", "always", "never"] = "auto"
    """On a GPU, spend about a minute on torch.compile. auto does so where the run repays it."""
    workers: Annotated[int, Between(1, 256)] | None = None
    """Threads that load data, and processes that simulate. By default, set by the number of cores."""
    log_every: Count = 20
    """Steps between rows of metrics.jsonl."""
    track: Literal["tensorboard", "wandb", "trackio"] | None = None
    """Send those rows to this tracker too. wandb uploads them, unless WANDB_MODE is offline."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default, as often as costs 2% of the time."""
    keep_every: Count | None = None
    """Keep a checkpoint at every so many steps, as RUN@STEP, beside the last and the best."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.robot and is_task(self.robot):  # a run keeps a task file's content, and not its path
            object.__setattr__(self, "robot", find_task(self.robot).name)
        if self.encoder != STATE:
            check_encoder_name(self.encoder)
        elif self.finetune or self.weights or self.cameras:
            raise RobotstackError(
                "The encoder `state` sees no images. Leave out finetune, weights and cameras."
            )

    def unused_settings(self) -> dict[str, str]:
        """Return the settings that the others leave with no effect, and when each has one."""
        unused = {}
        if self.compile == "always" and (self.eager or self.device == "cpu"):
            unused["compile"] = "on a GPU, without --eager"
        if not self.finetune:
            unused["encoder_lr"] = "with --finetune"
        if self.encoder == STATE:
            augmenting = ("shift_pixels", "colour_jitter", "augment", "crop", "overlay", "replace_background")
            visual = ("input_size", "blur", "token_stride", *augmenting)
            unused |= dict.fromkeys(visual, "with a vision encoder")
        return unused

    def stamps(self, task: str | None = None) -> Stamps:
        """Return those of the code and the files that the settings only name. `task` is the data's."""
        simulates = "simulator" in self.NEEDS or self.selects_best
        return (
            policy_stamps(self.method, None, getattr(self, "transforms", ()))
            | encoder_stamps(self.encoder, self.weights)
            | scene_stamps((self.robot or task) if simulates else None)
            | picture_stamps(getattr(self, "backgrounds", None))
        )

    @property
    def stackable(self) -> bool:
        """Tell whether runs that differ only in seed and demos can train as one batched model."""
        return False

    @property
    def selects_best(self) -> bool:
        """Tell whether rollouts choose a best checkpoint, which is kept beside the last."""
        return getattr(self, "select_episodes", 0) > 0

    @property
    def replay_size(self) -> int:
        """Return the most transitions that the run keeps in a replay buffer."""
        return 0

    @property
    def checkpoint_bytes(self) -> float:
        """Estimate the size for planning disk space, with the optimiser's state and without the encoder."""
        return 12e6


def encoder_stamps(name: str, weights: str | None) -> Stamps:
    file = weights or getattr(ENCODERS.get(name), "weights", None)
    return policy_stamps(None, name) | file_stamps(f"the weights of {name}", file and split_prefix(file)[0])


def picture_stamps(*paths: str | Path | None) -> Stamps:
    return {
        name: stamp for path in paths for name, stamp in file_stamps(f"the content of {path}", path).items()
    }


@dataclass(frozen=True, kw_only=True)
class EpisodeChoice(Bounded):
    """Every command that learns from episodes has these settings, each of which waives a check."""

    include: tuple[Flaw, ...] = ()
    """Also learn from episodes that failed, that were cut short, or that `deploy` recorded with no mark."""
    mix_tasks: Switch = False
    """Learn episodes with different sentences as one task, so that the policy reads no sentence."""
    trust_data: Switch = False
    """Learn although the actions contradict the joints."""
    drop_base: Switch = False
    """Learn the arms' actions alone, from episodes that also drive a mobile base."""

    @property
    def choice(self) -> "EpisodeChoice":
        return EpisodeChoice(**{name: getattr(self, name) for name in vars(EpisodeChoice())})

    def accepted(self) -> "EpisodeChoice":
        """Return the choice for data that a run has begun on, which no check of a new one stops."""
        return EpisodeChoice(include=self.include, mix_tasks=True, trust_data=True, drop_base=True)

    def or_those_of(self, settings: Mapping[str, Any]) -> "EpisodeChoice":
        """Return the choice with what is not set here taken from a run's or a recipe's settings."""
        given = {name: value or settings.get(name) or value for name, value in vars(self.choice).items()}
        return from_plain(EpisodeChoice, given, "The settings")


@dataclass(frozen=True, kw_only=True)
class DemonstrationsConfig(EpisodeChoice, RunConfig):
    # The data's identity tells whether these choose the episodes that a run began with.
    RESUMABLE = RunConfig.RESUMABLE | {"data", "replay_demos", *vars(EpisodeChoice())}

    data: tuple[Path, ...] = ()
    """Folders of episodes, ours or ALOHA's."""
    demos: Count | None = None
    """Use only so many demonstrations, taken from the folders in turn. Corrections are all kept."""


@dataclass(frozen=True)
class Augmentation:
    """These are the strengths of the random changes to frames. `ImitationConfig` says what each means."""

    shift_pixels: int = 0
    colour_jitter: float = 0.0
    crop: float = 0.0
    overlay: float = 0.0
    replace_background: float = 0.0


RECOMMENDED_AUGMENTATION = Augmentation(colour_jitter=0.3, crop=0.05, overlay=0.3, replace_background=0.7)
_CACHED_VIEWS = 3
_CHUNK_SECONDS, _DISPLACEMENT_CHUNK = 2.0, 5  # the second in steps, since errors in displacements add up
OPERATOR_SHARE = 0.5  # as in Sirius (Liu et al. 2023)
REAL_SHARE = 0.1  # of the draws, at least, for real episodes beside generated ones
LEAD_IN = 2.0  # seconds: one of ACT's chunks on an ALOHA, which is decided on before it plays


def timed_chunk(rate_hz: float | None, absolute: bool) -> int:
    """Return the steps in a chunk that no setting has fixed. An unknown rate is taken for ALOHA's."""
    steps = round(_CHUNK_SECONDS * (rate_hz or 50.0)) if absolute else _DISPLACEMENT_CHUNK
    return min(max(steps, 1), MAX_CHUNK)


@dataclass(frozen=True, kw_only=True)
class ImitationConfig(DemonstrationsConfig):
    RESUMABLE = DemonstrationsConfig.RESUMABLE | {"init_from", "cache_gb", "validate_every"}
    LOOP = "robotstack.training.imitation:imitate"
    NEEDS = frozenset({"demonstrations"})

    data_weights: tuple[Annotated[float, Between(1e-6, 1_000_000)], ...] | None = None
    """A number for each folder, in proportion to its share of the samples. By default, its frames' share,
    but real episodes beside generated ones get at least a tenth."""
    text_encoder: str = DEFAULT_TEXT_ENCODER
    """What reads the sentence, if the data has several tasks: hf:REPO, hf:FOLDER, a plug-in's, or one_hot."""
    init_from: Path | None = None
    """Start from this run, or RUN@best or RUN@STEP. Its network and settings become the defaults."""
    operator_share: Annotated[float, Between(0.001, 0.999)] | None = None
    """Draw this share of the samples from an operator's corrections. By default, at least half."""
    lead_in: Annotated[float, Between(0, 3600)] = LEAD_IN
    """Leave out the policy's rows for so many seconds before each take-over."""
    replay_demos: Annotated[int, Between(0)] | None = None
    """First replay so many simulated episodes, and warn if they fail. By default 3, from 1,000 steps up."""
    batch_size: BatchSize = 16
    """Samples in an update, for each process under torchrun."""
    lr: NonNegative = 1e-3
    """The learning rate, or its peak."""
    encoder_lr: NonNegative = 1e-5
    """The encoder's learning rate, when it is fine-tuned."""
    schedule: Literal["constant", "cosine"] = "constant"
    """cosine warms up over the first tenth of the steps, and then falls to nearly zero."""
    weight_decay: NonNegative = 0.0
    """AdamW's."""
    clip_norm: NonNegative | None = None
    """Scale the gradients down to this norm, where theirs is larger."""
    ema_decay: Decay | None = None
    """Validate and save a moving average of the weights, with this decay an update, such as 0.99."""
    transforms: tuple[str, ...] = ()
    """Transforms from plug-ins, which stand between the robot and the network in this order."""
    relative_actions: Annotated[bool | None, tyro.conf.FlagConversionOff] = False
    """Predict the arms' targets as offsets from the measured pose. None does so if the data allows it."""
    horizon_share: Annotated[float, Between(0.001, 1)] | None = None
    """The share of a chunk of joint targets that is played before the next prediction. By default, all."""
    shared_scale: Switch = False
    """Normalise the arms' joints alike, so that the tremor of one that hardly moves is not magnified."""
    joint_noise: Annotated[float, Between(0, 1)] = 0.0
    """Disturb the joints by about so many standard deviations, and teach the way back from there."""
    even_pace: Switch = False
    """Learn joint targets at the demonstrations' mean pace, and without the wait before the first motion."""
    hold_at_end: Switch = False
    """Learn to keep the last joint targets after a demonstration has ended."""
    max_frames: Count | None = None
    """Learn from about so many frames a camera, evenly spaced, but from at least five a second."""
    max_side: _InputSide | None = None
    """Without --input-size, shrink larger frames until their longer side has so many pixels."""
    shift_pixels: Pixels = 0
    """Augment: move each frame by up to this many pixels."""
    colour_jitter: _Fraction = 0.0
    """Augment: scale brightness, contrast and saturation by up to this share."""
    augment: Switch = False
    """True turns on crop, colour, overlay and background replacement, at strengths that suit most tasks."""
    crop: _Fraction | None = None
    """Augment: cut up to this share off each frame's sides, and enlarge the rest."""
    overlay: _Fraction | None = None
    """Augment: blend each frame with a random picture, which has up to this weight."""
    replace_background: Annotated[float, Between(0, 1)] | None = None
    """Augment: with this chance, show a random picture behind the robot and the objects."""
    backgrounds: Path | None = None
    """A folder of photographs, to use for those pictures beside the generated textures."""
    cached_views: Annotated[int, Between(0, 64)] | None = None
    """Augmented copies of each frame that a frozen encoder encodes once. 0 encodes new ones in every update.
    By default 3, or 0 if the frames are only shifted and jittered."""
    start_share: _Fraction = 0.0
    """Draw this share of the samples from episodes' first rows, where only the image shows what to do."""
    validation: _Fraction = 0.0
    """The share of each folder's episodes that is held out of training, drawn by the seed."""
    validate_every: Count = 250
    """Steps between measurements of the error on the held-out episodes."""
    select_episodes: Episodes = 0
    """Simulated episodes that score a checkpoint, to choose the best. With 0, the held-out error chooses."""
    select_every: Count = 1000
    """Steps between those rollouts."""
    cache_gb: NonNegative = 20.0
    """Cache a frozen encoder's features on disk if they take no more than this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text_encoder_name(self.text_encoder)
        for name in self.transforms:
            TRANSFORMS.find(name)

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if not self.caches:
            unused["cache_gb"] = "with a frozen vision encoder, and either no augmentation or --cached-views"
        if not (self.augmentation.overlay or self.augmentation.replace_background):
            unused["backgrounds"] = "with --augment, --overlay or --replace-background"
        if self.finetune or not (self.augments and self.cache_gb):
            unused["cached_views"] = "with augmentation, a frozen encoder and a cache"
        if self.init_from:
            unused |= dict.fromkeys(("weights", "input_size", "text_encoder"), "without --init-from")
        if self.input_size or self.init_from or self.encoder == STATE:
            unused["max_side"] = "with a vision encoder, and without --input-size or --init-from"
        if self.encoder == STATE:
            unused["max_frames"] = "with a vision encoder"
        if not self.validation:
            unused["validate_every"] = "with --validation"
        if not self.select_episodes:
            unused["select_every"] = "with --select-episodes"
        return unused

    @property
    def augmentation(self) -> Augmentation:
        """A strength that is given overrides that of `augment`."""
        if self.encoder == STATE:
            return Augmentation()
        base = RECOMMENDED_AUGMENTATION if self.augment else Augmentation()
        given = {"crop": self.crop, "overlay": self.overlay, "replace_background": self.replace_background}
        return replace(
            base,
            shift_pixels=self.shift_pixels,
            colour_jitter=self.colour_jitter or base.colour_jitter,
            **{name: strength for name, strength in given.items() if strength is not None},
        )

    @property
    def augments(self) -> bool:
        return self.augmentation != Augmentation()

    @property
    def augmented_views(self) -> int:
        """Return how many augmented copies of each frame are cached, if any frames are."""
        if not self.augments:
            return 0
        if self.cached_views is not None:
            return self.cached_views
        strengths = self.augmentation
        return _CACHED_VIEWS if strengths.crop or strengths.overlay or strengths.replace_background else 0

    @property
    def caches(self) -> bool:
        """Tell whether frames are encoded once, before training."""
        if self.encoder == STATE or self.finetune or not self.cache_gb:
            return False
        return not self.augments or self.augmented_views > 0

    @property
    def stackable(self) -> bool:
        same_features = self.caches and is_pretrained(self.encoder) and not self.augments
        plain = METHODS[self.method].stackable_heads and not (
            self.clip_norm or self.transforms or self.joint_noise
        )
        return plain and (self.encoder == STATE or same_features)
