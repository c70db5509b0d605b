"""Random changes to frames, on their device. Frames are uint8, batch x height x width x 3."""

import torch
from torch import Tensor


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
