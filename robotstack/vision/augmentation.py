"""These functions change frames at random, on their device. Frames are uint8, batch x height x width x 3."""

import torch
from torch import Tensor
from torch.nn import functional


def random_shift(frames: Tensor, pixels: int) -> Tensor:
    """Move each frame by up to this many pixels each way, repeating its edge."""
    count, height, width, _ = frames.shape
    offsets = torch.randint(-pixels, pixels + 1, (2, count, 1), device=frames.device)
    rows = (torch.arange(height, device=frames.device) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=frames.device) + offsets[1]).clamp(0, width - 1)
    each = torch.arange(count, device=frames.device)
    return frames[each[:, None, None], rows[:, :, None], columns[:, None, :]]


def colour_jitter(frames: Tensor, strength: float) -> Tensor:
    """Scale each frame's brightness, contrast and saturation by factors within 1 +- strength."""
    draws = torch.rand(3, len(frames), 1, 1, 1, device=frames.device)
    brightness, contrast, saturation = 1 + strength * (2 * draws - 1)
    pixels = frames * brightness
    pixels = torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast)
    pixels = torch.lerp(pixels.mean(3, keepdim=True), pixels, saturation)
    return pixels.round().clamp(0, 255).to(torch.uint8)


def random_crop(frames: Tensor, share: float) -> Tensor:
    """Cut up to this share off each frame's height and width, and enlarge the rest again."""
    images = frames.movedim(3, 1).float()
    return _as_frames(_windows(images, frames.shape[1:3], 1 - share))


def overlay(frames: Tensor, pictures: Tensor, strength: float) -> Tensor:
    """Blend each frame with a random picture, which has a weight of up to `strength`.

    Pictures are floats from 0 to 1, count x 3 x height x width, of any size.
    """
    weights = strength * torch.rand(len(frames), 1, 1, 1, device=frames.device)
    return _as_frames(torch.lerp(frames.movedim(3, 1).float(), _backdrops(pictures, frames), weights))


def replace_background(frames: Tensor, foreground: Tensor, pictures: Tensor, chance: float) -> Tensor:
    """With this chance, show a random picture wherever `foreground`, batch x 1 x height x width, is 0."""
    chosen = torch.rand(len(frames), 1, 1, 1, device=frames.device) < chance
    kept = torch.where(chosen, foreground, 1.0)
    return _as_frames(torch.lerp(_backdrops(pictures, frames), frames.movedim(3, 1).float(), kept))


def _backdrops(pictures: Tensor, frames: Tensor) -> Tensor:
    """Return a part of a random picture for each frame, at the frames' size and scale of brightness."""
    chosen = pictures[torch.randint(len(pictures), (len(frames),), device=frames.device)]
    return 255 * _windows(chosen, frames.shape[1:3], 0.5)


def _windows(images: Tensor, size: torch.Size, smallest: float) -> Tensor:
    """Return a random window of each image, at this size. Its sides are at least `smallest` of the whole."""
    count = len(images)
    side = smallest + (1 - smallest) * torch.rand(count, device=images.device)
    x, y = (1 - side) * (2 * torch.rand(2, count, device=images.device) - 1)
    rows, columns = ((2 * torch.arange(length, device=images.device) + 1) / length - 1 for length in size)
    across = side[:, None, None] * columns + x[:, None, None]
    down = side[:, None, None] * rows[:, None] + y[:, None, None]
    grid = torch.stack(torch.broadcast_tensors(across, down), 3)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _as_frames(images: Tensor) -> Tensor:
    return images.round().clamp(0, 255).to(torch.uint8).movedim(1, 3).contiguous()
