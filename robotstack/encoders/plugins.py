"""This module makes an encoder of what a plug-in's factory returns, and checks it before it is used."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from robotstack.core.environment import no_telemetry
from robotstack.core.messages import RobotstackError
from robotstack.core.registry import ENCODERS
from robotstack.core.stamps import loaded_code_stamp
from robotstack.encoders.base import SMALL_FRAME, Encoder
from robotstack.encoders.config import PLUGIN_PREFIX, EncoderConfig, split_prefix, under_protocol
from robotstack.encoders.layouts import find_backbone, load_strictly
from robotstack.encoders.weights import read_tensors

_TRIAL_SIZES = (SMALL_FRAME, (96, 128))  # two, to find a network that takes only one size


class ModuleEncoder(Encoder):
    """This encoder wraps a plain torch module that returns a feature map, a vector or a ViT's tokens."""

    def _pooled(self, pixels: Tensor) -> Tensor:
        output, grid = self._run(pixels)
        return output[:, 0] if self.has_class_token else grid.mean((1, 2))

    def _tokens(self, pixels: Tensor) -> Tensor:
        return self._run(pixels)[1]

    def _run(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the module's output, and the same as a grid of tokens."""
        output = self.backbone(pixels.contiguous())
        if not isinstance(output, Tensor):
            raise TypeError(f"its forward returns a {type(output).__name__}, not one tensor")
        if output.ndim not in ((2, 3, 4) if self.patch else (2, 4)):
            raise ValueError(
                f"its forward returns the shape {tuple(output.shape)}, which is neither a feature map nor "
                "a vector. For a ViT's tokens, give patch= to register_encoder"
            )
        grid = output[:, None, None] if output.ndim == 2 else self._as_grid(output, pixels)
        self.has_class_token = output.ndim == 3 and output.shape[1] > grid.shape[1] * grid.shape[2]
        return output, grid

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Training moves networks to the channels-last format, in which the usual `x.view(batch, -1)` fails.
        return super()._apply(lambda tensor: fn(tensor).contiguous(), recurse)


def make_plugin_encoder(name: str, weights: str | Path | None, protocol: str | None) -> Encoder:
    entry = ENCODERS[name]
    weights = entry.weights if weights is None else weights
    encoder = _from_factory(name, pretrained=weights is None)
    config = replace(
        encoder.config,
        name=name,
        architecture=PLUGIN_PREFIX + (ENCODERS.plugin_of(name) or ""),
        preprocessing=replace(encoder.config.preprocessing, **entry.preprocessing),
    )
    _prepare(encoder, under_protocol(config, protocol, crop=encoder.patch is None))
    if weights is not None:
        path, prefix = split_prefix(weights)
        # A subclass of Encoder may keep layers of its own beside its backbone.
        whole = len(encoder.state_dict()) > len(encoder.backbone.state_dict())
        model = encoder if whole else encoder.backbone
        tensors = read_tensors(path)
        state = find_backbone(tensors, model.state_dict(), (), path, name, chosen=prefix, report=True)
        load_strictly(model, state, path, name)
    return encoder


def build_plugin_encoder(config: EncoderConfig) -> Encoder:
    """Build the network that a checkpoint names, for the checkpoint to fill."""
    ENCODERS.find(config.name, config.architecture.removeprefix(PLUGIN_PREFIX) or "that registered it")
    encoder = _from_factory(config.name, pretrained=False)
    _prepare(encoder, config)
    return encoder


@no_telemetry()  # a factory may well download from the hub
def _from_factory(name: str, pretrained: bool) -> Encoder:
    entry = ENCODERS[name]
    with _blaming_plugin(name, "cannot be made", "Correct its factory, which is called with no argument."):
        untrained = not pretrained and "pretrained" in inspect.signature(entry.factory).parameters
        made = entry.factory(pretrained=False) if untrained else entry.factory()
        if not isinstance(made, nn.Module):
            raise TypeError(f"its factory returns a {type(made).__name__}, not an Encoder or a torch module")
        if not isinstance(made, Encoder):
            patch = (entry.patch, entry.patch) if entry.patch else None
            made = ModuleEncoder(None, made, patch, class_token=False)
        made.code_digest = _source_digest(name, entry.factory, made)
        made.register_state_dict_post_hook(_copy_tied_weights)
        return made.cpu()


@torch.no_grad()
def _prepare(encoder: Encoder, config: EncoderConfig) -> None:
    """Configure it, freeze it, and run it on trial frames, from which its widths are read."""
    fix = "Correct the network or, if it takes only one image size, give input_size= to register_encoder."
    for size in _TRIAL_SIZES:
        with _blaming_plugin(config.name, f"fails on two frames of {size[0]} x {size[1]} pixels", fix):
            encoder.configure(config)
            frames = torch.full((2, *size, 3), 128, dtype=torch.uint8)
            tokens, pooled = encoder.eval().tokens(frames), encoder.pooled(frames)
            if (tokens.ndim, pooled.ndim, len(tokens), len(pooled)) != (4, 2, 2, 2):
                raise ValueError(
                    f"its tokens are {tuple(tokens.shape)} and its pooled features {tuple(pooled.shape)}, "
                    "not batch x rows x columns x channels and batch x channels"
                )
            if not (tokens.isfinite().all() and pooled.isfinite().all()):
                raise ValueError("its features are NaN or infinite")
            widths = tokens.shape[3], pooled.shape[1]
            if size != _TRIAL_SIZES[0] and widths != (encoder.token_dim, encoder.pooled_dim):
                raise ValueError("the number of its features changes with the image's size")
            encoder.token_dim, encoder.pooled_dim = widths
    encoder.requires_grad_(False)


@contextmanager
def _blaming_plugin(name: str, problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a plug-in's code can raise anything
        plugin = ENCODERS.plugin_of(name)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).name == plugin]
        origin = f" of the plug-in {plugin}" if plugin else ""
        line = f" (line {own[-1].lineno})" if own else ""
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise RobotstackError(
            f"The encoder {name!r}{origin}{line} {problem}: {type(error).__name__}: {cause}. {fix}"
        ) from error


def _source_digest(name: str, factory: Callable[..., Any], encoder: Encoder) -> str:
    """Hash the code of the plug-in, the factory and the network's layers, torch's and our own aside."""
    modules = {getattr(factory, "__module__", ""), *(type(layer).__module__ for layer in encoder.modules())}
    return loaded_code_stamp(modules, ENCODERS.source_of(name))


def _copy_tied_weights(encoder: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    """safetensors refuses to store two names for one tensor."""
    seen = set()
    for name in [name for name in state if name.startswith(prefix)]:
        if state[name].data_ptr() in seen:
            state[name] = state[name].clone()
        seen.add(state[name].data_ptr())
