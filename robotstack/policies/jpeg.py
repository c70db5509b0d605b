"""JPEG matching is the transform that compresses a live frame, as the demonstrations' frames were.

An exported policy has no libjpeg, so it gets the same round trip in tensor operations.
JPEG loses detail only in integer arithmetic, which float64 repeats exactly. simplejpeg encodes with
libjpeg's fast transform, whatever it is asked for, and decodes with the accurate one. The coefficients are
libjpeg's, since rounding the cosines afresh would change a few of them by one.
"""

import io

import numpy as np
import torch
from PIL import JpegImagePlugin
from torch import Tensor, nn
from torch.nn import functional

from robotstack.data.images import Jpeg, as_stored, encode_jpeg
from robotstack.policies.base import Policy
from robotstack.policies.transform_catalogue import JPEG_MATCHING
from robotstack.policies.transforms import Transform

# In units of 2^-13. Each row is a frequency at the first four pixels; the other four mirror them.
_HALF_COSINES = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
# In units of 2^-16.
_TO_YCBCR = ((19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329))
_TO_RGB = ((65536, 0, 91881), (65536, -22554, -46802), (65536, 116130, 0))
_CELLS = {"444": (1, 1), "422": (1, 2), "420": (2, 2)}  # the rows and columns that share a colour


class JpegMatching(Transform):
    name = JPEG_MATCHING
    config_type = Jpeg
    live_only = True

    def __init__(self, config: Jpeg, policy: Policy) -> None:
        super().__init__(config, policy)
        self.in_tensors = JpegRoundTrip(config)

    def frame(self, camera: str, frame: Tensor, qpos: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self.in_tensors(frame)
        return torch.from_numpy(as_stored(frame.numpy(), self.config))


class JpegRoundTrip(nn.Module):
    def __init__(self, jpeg: Jpeg) -> None:
        super().__init__()
        self._swapped, self._cell = jpeg.swapped, _CELLS[jpeg.subsampling]
        half = np.array(_HALF_COSINES)
        sample = encode_jpeg(np.zeros((8, 8, 3), np.uint8), jpeg.quality)
        tables = JpegImagePlugin.JpegImageFile(io.BytesIO(sample)).quantization
        steps = np.reshape([tables[0], tables[1]], (2, 8, 8))  # for the brightness, and for the colours
        gains = np.append(1, 2**0.5 * np.cos(np.arange(1, 8) * np.pi / 16))  # of the fast transform
        self.cosines = _constant(np.hstack([half, half[:, ::-1] * (-1) ** np.arange(8)[:, None]]))
        self.steps = _constant(steps)
        self.divisors = _constant(np.floor(steps * np.round(2**14 * np.outer(gains, gains)) / 2**11 + 0.5))
        self.to_ycbcr, self.to_rgb = _constant(np.transpose(_TO_YCBCR)), _constant(np.transpose(_TO_RGB))
        # These centre the brightness, and round the colour's halves down.
        self.offsets = _constant(np.array([-128 * 2**16, -1, -1]))

    def forward(self, frame: Tensor) -> Tensor:
        """Compress and decompress one uint8 frame, height x width x 3."""
        (height, width, _), (down, across) = frame.shape, self._cell
        frame = frame.flip(2) if self._swapped else frame
        planes = _rounded(frame.double() @ self.to_ycbcr + self.offsets, 16).permute(2, 0, 1)
        brightness = self._compressed(planes[:1], 0)
        colours = self._compressed(_shrunk(planes[1:], down, across), 1)
        colours = _enlarged(colours[:, : -(-height // down), : -(-width // across)], down, across)
        pixels = torch.cat([each[:, :height, :width] for each in (brightness, colours)]).permute(1, 2, 0)
        pixels = (_rounded(pixels @ self.to_rgb, 16) + 128).clamp(0, 255).to(torch.uint8)
        return pixels.flip(2) if self._swapped else pixels

    def _compressed(self, planes: Tensor, table: int) -> Tensor:
        """Return the planes after their round trip, filled up to whole blocks."""
        planes = _padded(planes, 8, 8)
        blocks = planes.unflatten(2, (-1, 8)).unflatten(1, (-1, 8)).transpose(2, 3)
        spectrum = _fast_transform(_fast_transform(blocks, -1), -2)
        spectrum = spectrum.sign() * (spectrum.abs() / self.divisors[table] + 0.5).floor() * self.steps[table]
        blocks = _rounded(_rounded(self.cosines.T @ spectrum, 11) @ self.cosines, 18).clamp(-128, 127)
        return blocks.transpose(2, 3).reshape(planes.shape)


def _padded(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat the last row and column, up to multiples of these numbers."""
    more = 0, -planes.shape[2] % columns, 0, -planes.shape[1] % rows
    return functional.pad(planes[None], more, mode="replicate")[0]


def _shrunk(planes: Tensor, down: int, across: int) -> Tensor:
    """Average each cell. libjpeg rounds down and up in alternate columns."""
    if across == 1:
        return planes
    sums = _padded(planes, down, 8 * across).unflatten(2, (-1, across)).unflatten(1, (-1, down)).sum((2, 4))
    return ((sums + down - 1 + torch.arange(sums.shape[2]) % 2) / (down * across)).floor()


def _enlarged(planes: Tensor, down: int, across: int) -> Tensor:
    """Weigh the nearer of two cells three times, with libjpeg's rounding. It repeats a very narrow plane."""
    if across == 1 or planes.shape[2] <= 2:
        return planes.repeat_interleave(down, 1).repeat_interleave(across, 2)

    def doubled(values: Tensor, axis: int, biases: tuple[int, int]) -> Tensor:
        count = values.shape[axis]
        neighbours = ((torch.arange(count) + step).clamp(0, count - 1) for step in (-1, 1))
        halves = [
            3 * values + values.index_select(axis, at) + bias
            for at, bias in zip(neighbours, biases, strict=True)
        ]
        return torch.stack(halves, axis + 1).flatten(axis, axis + 1)

    if down == 1:
        return (doubled(planes, 2, (1, 2)) / 4).floor()
    return (doubled(doubled(planes, 1, (0, 0)), 2, (8, 7)) / 16).floor()


def _constant(values: np.ndarray) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.float64), persistent=False)


def _fast_transform(values: Tensor, axis: int) -> Tensor:
    """Apply Arai, Agui and Nakajima's scaled cosine transform along an axis of 8, truncating products."""

    def times(part: Tensor, factor: float) -> Tensor:
        return (part * (round(256 * factor) / 256)).floor()

    x = values.unbind(axis)
    sums, gaps = [x[i] + x[7 - i] for i in range(4)], [x[i] - x[7 - i] for i in range(4)]
    outer, inner, slope = sums[0] + sums[3], sums[1] + sums[2], sums[0] - sums[3]
    even = times(slope + sums[1] - sums[2], 0.7071)
    early, late = gaps[0] + gaps[1], gaps[2] + gaps[3]
    turn, middle = times(late - early, 0.3827), times(gaps[1] + gaps[2], 0.7071)
    early, late = times(early, 1.3066) + turn, times(late, 0.5412) + turn
    above, below = gaps[0] + middle, gaps[0] - middle
    low = [outer + inner, above + early, slope + even, below - late]
    high = [outer - inner, below + late, slope - even, above - early]
    return torch.stack(low + high, axis)


def _rounded(values: Tensor, bits: int) -> Tensor:
    """Divide by 2^bits, and round halves up."""
    return (values / 2**bits + 0.5).floor()
