"""A transform of your own, as a plug-in: it gives each frame the demonstrations' mean colour.

export ROBOTSTACK_PLUGINS=docs/examples/new_transform.py
robotstack train act --data data/cube --transforms white_balance --out runs/balanced
robotstack eval runs/balanced --shifts none darker --out evals/balanced
robotstack export runs/balanced --out balanced.onnx
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import robotstack as rs


class WhiteBalance(rs.Transform):
    name = "white_balance"

    def __init__(self, config: Any, policy: Any) -> None:
        super().__init__(config, policy)
        self.cameras = list(policy.info.cameras)
        # A buffer is stored in the checkpoint. In float64, onnxruntime rounds every pixel as torch does.
        self.register_buffer("usual", torch.zeros(len(self.cameras), 3, dtype=torch.float64))

    def fit(self, episodes: Sequence[Any]) -> None:
        """Measure each camera's mean red, green and blue, once, before the training."""
        for number, camera in enumerate(self.cameras):
            colours = [episode.frame(camera, 0).mean((0, 1)) for episode in episodes]
            self.usual[number] = torch.from_numpy(np.mean(colours, 0))

    def frame(self, camera: str, frame: Tensor, qpos: Tensor) -> Tensor:
        """Scale the channels of one frame, which is uint8 and height x width x 3."""
        pixels = frame.double()
        gains = self.usual[self.cameras.index(camera)] / pixels.mean((0, 1)).clamp(min=1)
        return (pixels * gains + 0.5).floor().clamp(0, 255).to(torch.uint8)


rs.register_transform(WhiteBalance)
