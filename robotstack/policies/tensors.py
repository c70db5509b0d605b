"""This module writes safetensors files whole, and checks them against a network before they fill it."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from robotstack.core.files import write_bytes
from robotstack.core.messages import RobotstackError


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # Python's own write gives an OSError on a full disk, and the user's usual permissions.
    write_bytes(path, safetensors.torch.save(plain))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise RobotstackError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from error


def require_same_layout(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], source: Path | str
) -> None:
    """Refuse weights that lack a tensor, have a spare or misshapen one, or are not finite."""
    problem = None
    if missing := [name for name in wanted if name not in found]:
        problem = f"lacks {', '.join(missing[:4])}"
    elif spare := [name for name in found if name not in wanted]:
        problem = f"holds {', '.join(spare[:4])}, which the policy has no place for"
    elif name := next((name for name in wanted if found[name].shape != wanted[name].shape), None):
        problem = f"holds {name} with the shape {tuple(found[name].shape)}, not {tuple(wanted[name].shape)}"
    elif name := first_non_finite(found):
        problem = f"holds NaN or infinity in {name}"
    if problem:
        raise RobotstackError(f"{source} {problem}. Restore it from a copy, or train again.")


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)
