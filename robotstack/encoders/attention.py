"""Reads a ViT's attention without changing the ViT, by watching its calls to torch's fused attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robotstack.core.errors import RobotstackError


class _AttentionRecorder(TorchFunctionMode):
    """Keeps the arguments of the last self-attention: after rotary positions and any norm of q and k."""

    last: dict[str, Any] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            call = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            if call["query"].shape == call["key"].shape:  # a pooling head has a single query
                self.last = call
        return function(*args, **kwargs)


def last_attention(forward: Callable[[], object], patches: int, class_token: bool) -> Tensor:
    """Run `forward`, and return its last block's attention to the patches: batch x heads x patches."""
    with _AttentionRecorder() as recorder:
        forward()
    if (call := recorder.last) is None:
        raise RobotstackError(
            "This encoder does not use torch's fused attention, from which attention maps are read. "
            "Unset TIMM_FUSED_ATTN if it is set, or choose another ViT."
        )
    queries = slice(0, 1) if class_token else slice(-patches, None)
    query, key = call["query"][:, :, queries].float(), call["key"][:, :, -patches:].float()
    with torch.autocast(query.device.type, enabled=False):
        logits = query @ key.mT * (call.get("scale") or query.shape[-1] ** -0.5)
    if (bias := call.get("attn_mask")) is not None:  # relative positions
        logits = logits + bias[..., queries, -patches:]
    # A softmax over the patches alone is the full one, less the leading tokens, rescaled to sum to 1.
    return logits.softmax(-1).mean(2)
