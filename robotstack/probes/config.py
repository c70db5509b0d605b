"""This module holds each probe's settings, and the form of its result. It needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

from robotstack.core.config import Between, Bounded, Count
from robotstack.core.messages import RobotstackError, require_at_least
from robotstack.encoders.catalogue import check_encoder_name

_Amount = Annotated[int, Between(1, 10_000)]


class NotApplicable(Exception):
    """The encoder or the data cannot have this measure. The message says why."""


@dataclass(frozen=True)
class ProbeResult:
    values: dict[str, float] = field(default_factory=dict)
    """Fractions and accuracies are from 0 to 1."""
    picture: bytes | None = None
    """A PNG."""
    not_applicable: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(Bounded):
    function: ClassVar[str]
    """`module:function` in this package, from the config and a `FeatureExtractor` to a `ProbeResult`."""
    layout: ClassVar[str]
    """Where its data comes from, and how it must be laid out."""

    encoder: str = "resnet18"
    """A name from `robotstack list encoders`, timm:NAME or hf:REPO."""
    weights: str | None = None
    """A local file of the encoder's weights, in place of the download."""
    data: Path | None = None
    """The dataset's folder."""
    device: str = "auto"
    """auto (a GPU where there is one), cpu, cuda or cuda:N."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoder_name(self.encoder)

    def require_data(self) -> None:
        self.folder()

    def folder(self, *needed: str) -> Path:
        """Return the data's folder, which must hold these entries."""
        if self.data is None:
            raise RobotstackError(f"This probe needs --data: {self.layout}.")
        folder = Path(self.data).expanduser()
        for path in (folder / name for name in ("", *needed)):
            if not path.exists():
                raise self.wrong_data(f"{path} does not exist")
        return folder

    def wrong_data(self, problem: str) -> RobotstackError:
        return RobotstackError(f"{problem}. This probe needs {self.layout}.")


@dataclass(frozen=True, kw_only=True)
class JaccardProbe(ProbeConfig):
    """Measure how well a ViT's attention covers the objects, on PASCAL VOC or on a simulated scene."""

    function = "attention:jaccard"
    layout = (
        "PASCAL VOC 2012 (host.robots.ox.ac.uk/pascal/VOC/voc2012), as the folder VOC2012 with JPEGImages, "
        "SegmentationClass and ImageSets/Segmentation/val.txt; or --robot TASK, which needs no download"
    )
    robot: str | None = None
    """A simulated task, in place of --data. Its classes are the arms and the other things that move."""
    protocol: str | None = None
    """By default, the task's first."""
    cameras: tuple[str, ...] | None = None
    """By default, the task's own."""
    images: _Amount | None = None
    """Use only so many. By default all of VOC's, or 24 of a scene's."""
    mass: Annotated[float, Between(0.01, 1)] = 0.9
    """The fraction of the attention that the mask keeps. The DINO paper uses 0.6."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.robot and self.data:
            raise RobotstackError("Give either data or a robot to the probe, not both.")

    def require_data(self) -> None:
        from robotstack.data.dataset import episode_files

        if self.robot:
            return
        folder = self.folder()
        if self.protocol:
            raise RobotstackError("A protocol applies only to --robot. Leave out --protocol.")
        if self.cameras and not (isinstance(self, AttentionProbe) and episode_files(folder)):
            raise RobotstackError(f"The images in {folder} come from no camera. Leave out --cameras.")


@dataclass(frozen=True, kw_only=True)
class AttentionProbe(JaccardProbe):
    """Show where a ViT looks: in a simulated scene, in your episodes, or in a folder of images."""

    function = "attention:overlays"
    layout = "a folder of episodes or of images; or --robot TASK"
    images: _Amount | None = 6
    """How many to show."""


@dataclass(frozen=True, kw_only=True)
class FolderProbe(ProbeConfig):
    layout = "ImageNet-1k (image-net.org) or the like, as train/<class>/<image> and val/<class>/<image>"
    per_class: Count | None = None
    """Use only the first so many images of each class."""


@dataclass(frozen=True, kw_only=True)
class KnnProbe(FolderProbe):
    """Measure the accuracy of a vote among the nearest training images, by DINO's protocol."""

    function = "classification:knn"
    neighbours: _Amount = 20
    """How many vote."""


@dataclass(frozen=True, kw_only=True)
class LinearProbe(FolderProbe):
    """Measure the accuracy of a linear classifier that is trained on the frozen features."""

    function = "classification:linear"
    epochs: _Amount = 30
    """Passes over the training images."""


@dataclass(frozen=True, kw_only=True)
class ImagenetProbe(FolderProbe):
    """Measure ImageNet accuracy with the encoder's official head. CLIP is zero-shot."""

    function = "classification:imagenet"
    layout = "ImageNet-1k (image-net.org), as val/<WordNet id>/<image>"
    head: str | None = None
    """A local file of the head, or for CLIP a folder with its text model, in place of the download."""


@dataclass(frozen=True, kw_only=True)
class ShapeBiasProbe(ProbeConfig):
    """Measure how often the official head names an image's shape rather than its texture."""

    function = "shape_bias:shape_bias"
    layout = (
        "the cue-conflict set (github.com/bethgelab/model-vs-human/releases/download/v0.1/"
        "cue-conflict.tar.gz), unpacked, with files such as airplane/airplane1-bicycle2.png"
    )
    head: str | None = None
    """A local file of the head, or for CLIP a folder with its text model, in place of the download."""


@dataclass(frozen=True, kw_only=True)
class EpisodeProbe(ProbeConfig):
    layout = "a folder of episodes, such as `robotstack record` writes"
    fewest: ClassVar[int] = 2
    """Episodes that it needs."""
    cameras: tuple[str, ...] | None = None
    """By default, all of the data's."""
    demos: int | None = None
    """Use only the first so many episodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self.fewest, demos=self.demos)


@dataclass(frozen=True, kw_only=True)
class StateProbe(EpisodeProbe):
    """Run Hu's linear probe: the error of a regression from the features to the simulator's state."""

    function = "state:state"
    epochs: _Amount = 100
    """Passes over the first four fifths of the episodes. The rest are held out."""


@dataclass(frozen=True, kw_only=True)
class TransportProbe(EpisodeProbe):
    """Draw the transport plan between the first two demonstrations, which good features make diagonal."""

    function = "progress:transport"


@dataclass(frozen=True, kw_only=True)
class RewardProbe(EpisodeProbe):
    """Compare ROT's visual reward with the task's own. The first episode is the demonstration."""

    function = "progress:reward"


PROBES: dict[str, type[ProbeConfig]] = {
    "jaccard": JaccardProbe,
    "attention": AttentionProbe,
    "knn": KnnProbe,
    "linear": LinearProbe,
    "imagenet": ImagenetProbe,
    "shape-bias": ShapeBiasProbe,
    "state": StateProbe,
    "transport": TransportProbe,
    "reward": RewardProbe,
}
