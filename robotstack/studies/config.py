"""This module describes a study file: its encoders and seeds, the grids that they run on, and its probes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from robotstack.core.config import Between, Bounded, from_plain, read_toml
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.robot import ImageSize, Quality
from robotstack.core.seeds import Seed
from robotstack.encoders.catalogue import check_encoder_name
from robotstack.runtime.demonstrations import EpisodeCount
from robotstack.sim.shifts import UNSHIFTED, split_strength
from robotstack.training.config import STATE, ImitationConfig
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.recipes import Method, find_method

# The grid or the runner sets these settings of `train`. The values say where to give each instead.
_RESERVED = {
    "encoder": "encoders",
    "weights": "[weights]",
    "seed": "seeds",
    "robot": "the grid's tasks",
    **dict.fromkeys(("out", "device", "workers"), "the study command's flags"),
    **{key: f"the grid's {key}" for key in ("data", "demos", "cameras", "protocol", "image_size", "quality")},
}

Treatment = Literal["augmented", "hardened", "augmented+hardened"]
AUGMENTED, HARDENED = "augmented", "hardened"


@dataclass(frozen=True)
class Grid(Bounded):
    """A grid trains a policy for each encoder, seed, task, camera and number of demonstrations."""

    method: str = "bc"
    name: str | None = None
    """Grids of one name are ranked together. By default, the method and whether it fine-tunes."""
    tasks: tuple[str, ...] | None = None
    data: tuple[Path, ...] | None = None
    """Folders of your own episodes, in place of tasks."""
    protocol: str | None = None
    cameras: tuple[str | tuple[str, ...], ...] | None = None
    """An inner list is one policy that sees several. By default, one policy sees the task's own."""
    demos: tuple[EpisodeCount, ...] | None = None
    image_size: ImageSize | None = None
    quality: Quality = "fast"
    frame_every: EpisodeCount = 1
    preset: str | None = None
    train: dict[str, Any] = field(default_factory=dict)
    """Settings of `robotstack train`."""
    shifts: tuple[str, ...] = (UNSHIFTED,)
    strengths: tuple[Annotated[float, Between(0.001, 1)], ...] = (1.0,)
    """Each shift is played at these, and always at 1. With a lower one, the area under the curve ranks."""
    distractors: str = "generated"
    episodes: EpisodeCount = 20
    """Rollouts in each condition or, with a pilot, their mean number."""
    pilot: Annotated[int, Between(2)] | None = None
    """Play so many in each condition first, and the rest in those in which the encoders differed."""
    own_starts: bool = False
    """Give each seed and condition initial states of its own. Every encoder still plays the same ones."""
    treatments: tuple[Treatment, ...] = ()
    """Each treatment gives a further policy beside every plain one."""
    treated_encoders: tuple[str, ...] | None = None
    """The encoders that get the treatments. By default, all that see images."""
    hardening: dict[str, Any] = field(default_factory=dict)
    """Settings of `robotstack harden`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        method = find_method(self.method)
        _require_choices(tasks=self.tasks, data=self.data, cameras=self.cameras, demos=self.demos)
        _require_choices(shifts=self.shifts, strengths=self.strengths)
        if min(self.strengths) < 1 and self.shifts == (UNSHIFTED,):
            raise RobotstackError('strengths needs shifts, such as shifts = ["all"].')
        for name in (name for name in self.shifts if split_strength(name)[0] != name):
            raise RobotstackError(
                f"A study ranks by whole shifts. In place of {name}, give the grid strengths."
            )
        if self.pilot and self.pilot >= self.episodes:
            raise RobotstackError(f"pilot must be less than episodes, which is {self.episodes}. Lower it.")
        for cameras in self.cameras or ():
            _require_choices(cameras=[cameras] if isinstance(cameras, str) and cameras else cameras)
        if not (self.tasks or self.data):
            raise RobotstackError("A grid needs tasks, or data for your own episodes.")
        if self.data and len(self.tasks or ()) > 1:
            raise RobotstackError("A grid with data takes at most one task, in which it is evaluated.")
        if self.data and (self.image_size or self.frame_every > 1 or self.quality != "fast"):
            raise RobotstackError(
                "A grid's own data keeps its size, quality and frames. `data render` changes them."
            )
        if not method.needs_demonstrations and (self.data or self.demos):
            raise RobotstackError(f"{method.title} takes no demonstrations. Leave out data and demos.")
        if method.needs_demonstrations and not (self.data or self.demos):
            raise RobotstackError("A grid needs the numbers of demonstrations, such as demos = [25].")
        if method.needs_every_frame and self.frame_every > 1:
            raise RobotstackError(f"{method.title} needs a frame on every row. Leave out frame_every.")
        for key in sorted(self.train.keys() & _RESERVED.keys()):
            raise RobotstackError(f"A study sets train.{key} itself. Use {_RESERVED[key]}.")
        self._check_treatments(method)

    def _check_treatments(self, method: Method) -> None:
        _require_choices(treatments=self.treatments or None, treated_encoders=self.treated_encoders)
        steps = {step for treatment in self.treatments for step in treatment.split("+")}
        if self.treated_encoders and not steps:
            raise RobotstackError('treated_encoders needs treatments, such as treatments = ["hardened"].')
        if self.hardening and HARDENED not in steps:
            raise RobotstackError(
                'No policy is hardened. Leave out hardening, or add treatments = ["hardened"].'
            )
        if HARDENED in steps and not method.needs_demonstrations:
            raise RobotstackError(f"Hardening learns from demonstrations, and {method.title} takes none.")
        if AUGMENTED in steps and not isinstance(next(iter(method.presets.values())), ImitationConfig):
            raise RobotstackError(f"Augmentation is for imitation, and {method.title} learns from rewards.")
        if AUGMENTED in steps and "augment" in self.train:
            raise RobotstackError(
                "The treatment sets train.augment, which the plain policies must lack. Leave it out."
            )
        for key in sorted(self.hardening.keys() & {"seed", "demos", "device"}):
            raise RobotstackError(f"A study sets hardening.{key} itself. Leave it out.")
        from_plain(HardenConfig, self.hardening, "A grid's hardening")


@dataclass(frozen=True)
class Resources(Bounded):
    """These are the cores and GPUs that one job takes."""

    cpus: Annotated[int, Between(1, 256)] | None = None
    """Cores. By default 1, or with GPUs an equal part of the machine's."""
    gpus: Annotated[float, Between(0, 1)] | None = None
    """GPUs. By default 1 where there are any. Recording takes none."""


@dataclass(frozen=True)
class Study(Bounded):
    encoders: tuple[str, ...]
    name: str = "Encoder study"
    paper: Literal["hu", "burns"] | None = None
    """The paper whose published figures the report shows."""
    seeds: tuple[Seed, ...] = (0, 1, 2)
    weights: dict[str, str] = field(default_factory=dict)
    """Local files, by encoder, in place of the downloads."""
    grid: tuple[Grid, ...] = ()
    probe: tuple[dict[str, Any], ...] = ()
    """Each probe has a `kind`, that probe's settings, and optionally `tasks`."""
    resources: Resources = Resources()
    race: bool = False
    """Evaluate in rounds, and only those encoders that may still come first."""
    names: dict[str, str] = field(default_factory=dict)
    """What the tables call the encoders."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_choices(encoders=self.encoders, seeds=self.seeds)
        seeing = [name for name in self.encoders if name != STATE]
        for name in seeing:
            check_encoder_name(name)
        for table in "weights", "names":
            for name in sorted(getattr(self, table).keys() - set(self.encoders)):
                raise unknown_name(f"encoder in [{table}]", name, self.encoders)
        for grid in self.grid:
            if grid.treatments and not seeing:
                raise RobotstackError("The encoder `state` sees no images. Leave out the treatments.")
            for name in sorted(set(grid.treated_encoders or ()) - set(seeing)):
                raise unknown_name("vision encoder in treated_encoders", name, seeing)
        if not (self.grid or self.probe):
            raise RobotstackError("It has nothing to run. Add a [[grid]] or a [[probe]].")


def read_study(path: str | Path) -> Study:
    return from_plain(Study, read_toml(Path(path).expanduser()), path)


def _require_choices(**lists: Sequence[object] | None) -> None:
    for name, values in lists.items():
        if values is not None and not values:
            raise RobotstackError(f"{name} is an empty list. Give at least one.")
        for value, count in Counter(values).most_common(1):
            if count > 1:
                raise RobotstackError(f"{name} lists {value} twice. Remove one.")
