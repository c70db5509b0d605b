"""A frozen encoder on its device, fed with frames in batches."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import progress
from robotstack.encoders.base import Encoder
from robotstack.encoders.factory import make_encoder
from robotstack.policies.acceleration import Accelerator
from robotstack.probes.config import ProbeConfig

Item = TypeVar("Item")


class FeatureExtractor:
    def __init__(self, encoder: Encoder, device: str = "auto") -> None:
        self.accelerator = Accelerator(device, eager=True)
        self.encoder = self.accelerator.place(encoder)

    @classmethod
    def of(cls, config: ProbeConfig) -> Self:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for an untrained encoder
            return cls(make_encoder(config.encoder, weights=config.weights), config.device)

    @torch.no_grad()
    def map(
        self,
        items: Sequence[Item],
        read: Callable[[Item], np.ndarray],
        function: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """A row on the host for each item's frame: by default, its pooled features."""
        size, results = 128 if self.accelerator.on_gpu else 8, torch.empty(0)
        with (
            progress("Encoding", len(items), silent=len(items) < 200) as advance,
            ThreadPoolExecutor() as pool,
            self.accelerator.float32(),
        ):
            for start in range(0, len(items), size):
                frames = torch.from_numpy(np.stack(list(pool.map(read, items[start : start + size]))))
                rows = (function or self.encoder.pooled)(frames.to(self.accelerator.device))
                if not rows.isfinite().all():
                    raise RobotstackError(
                        f"{self.encoder.config.name} gave NaN or infinity. Check its weights."
                    )
                if start == 0:
                    results = torch.empty(len(items), *rows.shape[1:], dtype=rows.dtype)
                results[start : start + size] = rows
                advance(len(rows))
        return results
