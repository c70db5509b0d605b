"""A text encoder is frozen, and turns a sentence into a vector for each of its tokens."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.messages import RobotstackError, require_extra, unknown_name
from robotstack.core.registry import TEXT_ENCODERS

TextEncoder = Callable[[str], ArrayLike]
"""It returns tokens x numbers, in the sentence's order."""

DEFAULT_TEXT_ENCODER = "hf:sentence-transformers/all-MiniLM-L6-v2"
ONE_HOT = "one_hot"
"""In place of a text encoder's name: a number for each task, which only its own wordings give."""
_HUB = "hf:"
_CONFIG, _TOKENIZER, _WEIGHTS = _FILES = "config.json", "tokenizer.json", "model.safetensors"


def register_text_encoder(name: str, factory: Callable[[], TextEncoder]) -> None:
    """Add a choice to `--text-encoder`. If `factory` returns a torch module, checkpoints keep its weights."""
    if not callable(factory):
        raise RobotstackError(f"The text encoder {name} needs a function or class, not {factory!r:.60}.")
    if name == ONE_HOT or str(name).startswith(_HUB):
        raise RobotstackError(f"The text encoder name {name!r} is taken. Choose another.")
    TEXT_ENCODERS.add(name, factory)


def check_text_encoder_name(name: str) -> None:
    if name != ONE_HOT and not name.startswith(_HUB) and name not in TEXT_ENCODERS:
        raise unknown_name("text encoder", name, [DEFAULT_TEXT_ENCODER, ONE_HOT, *TEXT_ENCODERS])


def open_text_encoder(name: str, stored: Path | None = None) -> TextEncoder:
    """`name` is a registered one, hf:REPO or hf:FOLDER. `stored` is what `store_text_encoder` wrote."""
    if name.startswith(_HUB):
        return _Transformer(stored or _download(name.removeprefix(_HUB)))
    import torch

    from robotstack.encoders.weights import read_tensors

    with torch.random.fork_rng(devices=[]):
        encoder = TEXT_ENCODERS.find(name)()
    if isinstance(encoder, torch.nn.Module):
        if stored:
            encoder.load_state_dict(read_tensors(stored / _WEIGHTS))
        encoder.eval().requires_grad_(False)
    return encoder


def store_text_encoder(encoder: TextEncoder, folder: Path) -> None:
    import torch
    from safetensors.torch import save_model

    folder.mkdir()
    if isinstance(encoder, _Transformer):
        for name in _FILES:
            shutil.copyfile(encoder.folder / name, folder / name)
    elif isinstance(encoder, torch.nn.Module):
        save_model(encoder, str(folder / _WEIGHTS))


def _download(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    from robotstack.encoders.download import hub_file

    fix = f"give the folder of its {', '.join(_FILES)} as --text-encoder hf:FOLDER"
    return [hub_file(source, [name], fix) for name in _FILES][-1].parent


class _Transformer:
    """Each token is its first layer's vector, which names the word, beside its last, which has its sense."""

    def __init__(self, folder: Path) -> None:
        require_extra("transformers", "hf")
        import torch
        import transformers
        from tokenizers import Tokenizer

        from robotstack.encoders.hf_models import model_settings

        self.folder = folder
        transformers.logging.disable_progress_bar()
        try:
            settings = model_settings(json.loads((folder / _CONFIG).read_bytes()))
            config = transformers.CONFIG_MAPPING[settings.pop("model_type")](**settings)
            with torch.random.fork_rng(devices=[]):
                self._model = transformers.MODEL_MAPPING[type(config)].from_pretrained(
                    folder, config=config, use_safetensors=True, local_files_only=True, dtype=torch.float32
                )
            self._tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(config.max_position_embeddings - 2)
            self("a test")
        except Exception as error:  # the two libraries share no class of error
            raise RobotstackError(
                f"{folder} holds no text encoder like BERT that can be loaded ({error!r:.200}). "
                f"It needs {', '.join(_FILES)}: restore them, or choose another --text-encoder."
            ) from error

    def __call__(self, sentence: str) -> np.ndarray:
        import torch

        tokens = self._tokenizer.encode(sentence)
        with torch.no_grad():
            layers = self._model(torch.tensor([tokens.ids]), output_hidden_states=True).hidden_states
        ends = torch.nn.functional.normalize(torch.stack([layers[0][0], layers[-1][0]], 1), dim=2).flatten(1)
        words = np.flatnonzero(np.logical_not(tokens.special_tokens_mask))
        return ends.numpy()[words] if len(words) else ends.numpy()
