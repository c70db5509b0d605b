"""This module finds a backbone among a file's tensors, and loads all of it or none."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch

from robotstack.core.messages import RobotstackError, notify
from robotstack.encoders.renaming import State, renamings
from robotstack.encoders.weights import describe_tensors, outline, same_tensors, some

# Parts of a ViT's body. A file that has one which the model lacks would load, and compute something else.
_OPTIONAL_PARTS = {"cls_token", "reg_token", "dist_token", "pos_embed", "norm_pre"}
_VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}


@dataclass(frozen=True)
class Match:
    """A match is the tensors under one prefix, renamed as the network names them."""

    prefix: str
    how: str
    """What had to be done to the names, in words. Empty if nothing."""
    state: State
    missing: list[str]
    misshapen: list[str]

    @property
    def faults(self) -> float:
        return len(self.missing) + len(self.misshapen) / 2


def find_backbone(
    tensors: State,
    names: State,
    prefixes: Sequence[str],
    path: Path,
    title: str,
    *,
    chosen: str | None = None,
    convert: Callable[[State], State] | None = None,
    report: bool = False,
) -> State:
    """Return the tensors of the network whose state dict is `names`, under its own names.

    It may lie anywhere in the file. Of several, the one under `chosen` is taken, which is the user's choice,
    or else the one under the first of `prefixes`, where the encoder's authors keep it. `convert` is one more
    renaming to try. `report` tells the user what was read and what was left out.
    """
    every = _matches(tensors, names, convert)
    matches = [match for match in every if match.prefix.startswith(chosen or "")]
    fitting = [match for match in matches if not match.faults]
    if not matches and (elsewhere := [match.prefix for match in every if not match.faults]):
        raise RobotstackError(
            f"{path} has no network under {chosen!r}. Give {prefix_flags(path, elsewhere)}."
        )
    if not fitting:
        raise _another_architecture(path, title, _nearest(matches, tensors, names), tensors)
    preferred = prefixes if chosen is None else [chosen]
    fitting = [match for prefix in preferred for match in fitting if match.prefix == prefix][:1] or fitting
    found, *others = fitting
    if not all(same_tensors(found.state, other.state) for other in others):
        choices = prefix_flags(path, [match.prefix for match in fitting])
        raise RobotstackError(f"{path} holds several networks that fit {title}. Choose one with {choices}.")
    left_out = [name for name in tensors if not name.startswith(found.prefix)]
    left_out += [found.prefix + name for name in _needed(found.state) if name not in names]
    notes = f" under {found.prefix!r}" if found.prefix else ""
    notes += f", {found.how}" if found.how else ""
    notes += f". Left out: {outline(left_out, found.prefix)}" if left_out else ""
    if report and notes:
        notify(f"Read {title} from {path.name}{notes}.")
    return found.state


def load_strictly(model: Any, state: State, path: Path, title: str) -> None:
    """Fill a model with what `find_backbone` found. The file may hold more only in heads and the like."""
    wanted = _needed(model.state_dict())
    for name, tensor in wanted.items():
        if state[name].shape != tensor.shape:
            raise _another_architecture(path, title, _shapes(name, state, wanted), state)
    if surplus := _surplus(state, model):
        raise _another_architecture(path, title, f"it also has {some(surplus)}", state)
    if broken := [name for name in wanted if not state[name].isfinite().all()]:
        raise RobotstackError(
            f"{path} has NaN or infinite values in {some(broken)}. Use an earlier checkpoint."
        )
    model.load_state_dict(model.state_dict() | {name: state[name] for name in wanted})


def _needed(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.endswith("num_batches_tracked")}


def _surplus(state: State, model: Any) -> list[str]:
    """Return tensors within the model's body that it lacks. A ResNet-34 has every tensor of a ResNet-18."""
    body = {name.split(".")[0] for name in model.state_dict()} | _OPTIONAL_PARTS
    known = {*model.state_dict(), *dict(model.named_buffers())}
    classifier = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    return [
        name
        for name in _needed(state)
        if name not in known and name.split(".")[0] in body and not name.startswith(classifier)
    ]


def _matches(tensors: State, names: State, convert: Callable[[State], State] | None = None) -> list[Match]:
    """Return the best renaming of what lies under each prefix, where any of it looks like the network."""
    wanted = _needed(names)
    under: dict[str, State] = defaultdict(dict)
    for name, tensor in tensors.items():
        parts = name.split(".")
        for cut in range(len(parts)):
            rest = ".".join(parts[cut:])
            under[name.removesuffix(rest)][rest] = tensor
    matches = []
    for prefix, state in under.items():
        if len(state) >= len(wanted) / 4:
            tried = [_compare(prefix, *renaming, wanted) for renaming in renamings(state, names, convert)]
            best = min(tried, key=lambda match: match.faults)
            if len(best.missing) < len(wanted) or not wanted:
                matches.append(best)
    return matches


def _compare(prefix: str, how: str, state: State, wanted: State) -> Match:
    missing = [name for name in wanted if name not in state]
    # A ViT's positions depend on the image size that it was trained at, and are fitted later.
    present = [name for name in wanted if name in state and name != "pos_embed"]
    return Match(prefix, how, state, missing, [n for n in present if state[n].shape != wanted[n].shape])


def _nearest(matches: list[Match], tensors: State, names: State) -> str:
    wanted = _needed(names)
    best = min(matches, key=lambda match: match.faults, default=None)
    if best is None or len(best.missing) > 0.9 * len(wanted):
        return f"it has nothing like {describe_tensors(wanted, 2)}. It holds {describe_tensors(tensors)}"
    differences = []
    if best.missing:
        differences.append(f"it lacks {some(best.missing)}")
    if best.misshapen:
        differences.append(_shapes(best.misshapen[0], best.state, wanted))
    if extra := [name for name in _needed(best.state) if name not in wanted]:
        differences.append(f"it also has {some(extra)}")
    same = len(wanted) - len(best.missing) - len(best.misshapen)
    place = f"under {best.prefix!r}" if best.prefix else "at its top level"
    return f"the nearest match, {place}, has {same} of the {len(wanted)} tensors; {'; '.join(differences)}"


def _another_architecture(path: Path, title: str, reason: str, tensors: State) -> RobotstackError:
    if architecture := _fitting_architecture(tensors):
        fix = f"It fits timm:{architecture}: name that as the encoder, or give {title}'s own file."
    else:
        fix = "Give that encoder's own file, or name the file's architecture as timm:NAME or hf:REPO."
    return RobotstackError(f"{path} does not fit the architecture of {title}: {reason}. {fix}")


def _fitting_architecture(tensors: State) -> str | None:
    """Return the common ResNet or ViT that the tensors fill, guessed from the shape of the first layer."""
    guesses = []
    for width, channels, _, side in {tensor.shape for tensor in tensors.values() if tensor.ndim == 4}:
        if (width, channels, side) == (64, 3, 7):
            guesses += [f"resnet{depth}" for depth in (18, 34, 50, 101)]
        elif channels == 3 and width in _VIT_SIZES:
            vit = f"vit_{_VIT_SIZES[width]}_patch{side}"
            guesses += [f"{vit}_224", f"{vit}_dinov2", f"{vit}_reg4_dinov2"]
    for architecture in filter(timm.is_model, guesses):
        with torch.device("meta"):
            model = timm.create_model(architecture, num_classes=0)
        if any(not (m.faults or _surplus(m.state, model)) for m in _matches(tensors, model.state_dict())):
            return architecture
    return None


def prefix_flags(path: Path, prefixes: Sequence[str]) -> str:
    """Return the `--weights` flags that would choose each of these networks, for a message."""
    return " or ".join(f"--weights {f'{path}#{prefix}'!r}" for prefix in prefixes[:12])


def _shapes(name: str, state: State, wanted: State) -> str:
    return f"{name} is {tuple(state[name].shape)} there and {tuple(wanted[name].shape)} here"
