"""This module shows where a ViT's last block looks, as Burns's Jaccard index and as pictures."""

from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np
from PIL import Image

from robotstack.core.messages import progress
from robotstack.data.dataset import episode_files, open_dataset
from robotstack.data.images import encode_png
from robotstack.probes.config import JaccardProbe, NotApplicable, ProbeResult
from robotstack.probes.features import FeatureExtractor
from robotstack.probes.images import VOID, image_files, load_resized, masked_frames

_SHOWN = 6
_TILE = 168  # pixels high
_CLASS_COLOURS = np.array([(70, 130, 255), (255, 150, 0), (60, 200, 90), (220, 70, 200)])


def top_mass(maps: np.ndarray, mass: float) -> np.ndarray:
    """Return the strongest patches that hold this fraction of each of the maps (heads x rows x columns)."""
    flat = maps.reshape(len(maps), -1)
    order = flat.argsort(1, kind="stable")
    running = np.take_along_axis(flat, order, 1).cumsum(1, np.float64) / flat.sum(1, keepdims=True)
    return np.take_along_axis(running > 1 - mass, order.argsort(1), 1).reshape(maps.shape)


def best_overlap(kept: np.ndarray, classes: np.ndarray) -> float:
    """Return the best head's IoU, averaged over the classes. Void is background, as in Burns's code."""
    covered = _enlarged(kept, classes.shape)
    objects = (classes == number for number in np.setdiff1d(classes, (0, VOID)))
    return fmean(((covered & own).sum((1, 2)) / (covered | own).sum((1, 2))).max() for own in objects)


def jaccard(config: JaccardProbe, extractor: FeatureExtractor) -> ProbeResult:
    attention = _attention(extractor)
    rows, shown = [], list[list[np.ndarray]]()
    with progress("Images", config.images or 1449, silent=bool(config.robot)) as advance:  # VOC's number
        for frame, classes in masked_frames(config):
            advance()
            if not np.setdiff1d(classes, (0, VOID)).size:
                continue
            maps = attention(frame)
            whole = np.ones((1, 1, 1), bool)
            masks = top_mass(maps.mean(0)[None], config.mass), top_mass(maps, config.mass), whole
            rows.append([best_overlap(kept, classes) for kept in masks])
            if len(shown) < _SHOWN:
                shown.append([_tinted(frame, classes), *_views(frame, maps, config.mass)])
    if not rows:
        raise NotApplicable("No image shows an object.")
    names = ("heads_averaged", "best_head", "whole_image")
    return ProbeResult(dict(zip(names, np.mean(rows, 0).tolist(), strict=True)), _image_grid(shown))


def overlays(config: JaccardProbe, extractor: FeatureExtractor) -> ProbeResult:
    attention = _attention(extractor)
    columns = [[frame, *_views(frame, attention(frame), config.mass)] for frame in _frames(config)]
    return ProbeResult(picture=_image_grid(columns))


def _attention(extractor: FeatureExtractor) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from a frame to its maps, heads x rows x columns."""
    if extractor.encoder.patch is None:
        raise NotApplicable("Only a plain ViT has an attention map.")
    return lambda frame: extractor.map([frame], np.asarray, extractor.encoder.attention)[0].numpy()


def _frames(config: JaccardProbe) -> Iterator[np.ndarray]:
    count = config.images or _SHOWN
    if config.robot:
        yield from (frame for frame, _ in masked_frames(config))
    elif episode_files(folder := config.folder()):
        episode = open_dataset(folder)[0]
        cameras, rows = config.cameras or episode.cameras, episode.frame_rows
        if not cameras:
            raise NotApplicable("The episodes have no frames.")
        for index in range(count):
            yield episode.image(cameras[index % len(cameras)], int(rows[index * len(rows) // count]))
    elif files := image_files(folder):
        yield from map(load_resized, files[:count])
    else:
        raise config.wrong_data(f"{folder} holds neither episodes nor images")


def _enlarged(maps: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    rows, columns = (np.arange(new) * old // new for new, old in zip(size, maps.shape[1:], strict=False))
    return maps[:, rows][:, :, columns]


def _views(frame: np.ndarray, maps: np.ndarray, mass: float) -> list[np.ndarray]:
    """Return the heads' mean as a glow, and the part of the frame that the mask keeps."""
    mean = maps.mean(0)[None]
    glow = _enlarged(np.sqrt(mean / mean.max()), frame.shape)[0, ..., None] * 0.85
    kept = _enlarged(top_mass(mean, mass), frame.shape)[0, ..., None]
    return [(1 - glow) * 0.6 * frame + glow * (255, 220, 0), np.where(kept, frame, 0.2 * frame)]


def _tinted(frame: np.ndarray, classes: np.ndarray) -> np.ndarray:
    colours = _CLASS_COLOURS[(classes - 1) % len(_CLASS_COLOURS)]
    return np.where(np.isin(classes, (0, VOID))[..., None], frame, (frame + colours) / 2)


def _image_grid(columns: list[list[np.ndarray]]) -> bytes:
    def tile(view: np.ndarray) -> np.ndarray:
        width = view.shape[1] * _TILE // view.shape[0]
        return np.array(Image.fromarray(view.astype(np.uint8)).resize((width, _TILE)))

    return encode_png(np.hstack([np.vstack(list(map(tile, column))) for column in columns]))
