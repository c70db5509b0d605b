"""Perturbations of a recorded frame, which stand in for shifts of a scene. Frames are uint8 RGB."""

import numpy as np
from PIL import Image, ImageDraw


def light(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Brighter or darker, and more so on one side."""
    height, width = frame.shape[:2]
    angle, gain = random.uniform(0, 2 * np.pi), random.uniform(1.2, 1.6) ** random.choice((-1, 1))
    slope = np.sin(angle) * np.linspace(-1, 1, height)[:, None] + np.cos(angle) * np.linspace(-1, 1, width)
    return (frame * (gain * (1 + 0.25 * slope))[..., None]).clip(0, 255).astype(np.uint8)


def colour(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The commonest colour, which is usually the table's, is replaced. Its shading stays."""
    pixels = frame.astype(np.float32)
    bins = (frame // 32) @ np.array([64, 8, 1])
    usual = pixels[bins == np.bincount(bins.ravel()).argmax()].mean(0)
    nearness = np.exp(-np.square(pixels - usual).sum(2, keepdims=True) / (2 * 30**2))
    return (pixels + nearness * (random.uniform(20, 235, 3) - usual)).clip(0, 255).astype(np.uint8)


def clutter(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Five boxes and discs, around the middle of the frame, where the work usually is."""
    image = Image.fromarray(frame)
    draw, size = ImageDraw.Draw(image), np.array(image.size)
    for angle in random.uniform(0, 2 * np.pi, 5):
        middle = size * (0.5 + random.uniform(0.3, 0.45) * np.array([np.cos(angle), np.sin(angle)]))
        half = size.min() * random.uniform(0.03, 0.07, 2)
        shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
        shape([*(middle - half), *(middle + half)], fill=tuple(random.integers(0, 256, 3).tolist()))
    return np.array(image)


PERTURBATIONS = {"light": light, "colour": colour, "clutter": clutter}
