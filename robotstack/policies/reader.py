"""This module works out which of a policy's tasks a sentence asks for, from the sentence's word tokens.

A sentence's pooled vector is nearly the same for left and right, so each word is matched instead to the
learned words that it is most like. The answer is always one task, since half of two would reach for neither.
"""

import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from robotstack.core.features import TASK
from robotstack.core.messages import RobotstackError
from robotstack.core.sentences import checked_sentence
from robotstack.encoders.text import ONE_HOT, TextEncoder, open_text_encoder, store_text_encoder
from robotstack.policies.info import UNSURE, PolicyInfo
from robotstack.policies.tensors import read_tensors, write_tensors

CODE_SIZE = 32
"""The numbers by which a network is told its task."""

_WORDS_FILE, _ENCODER_FOLDER = "wordings.safetensors", "text_encoder"
_RIVALRY = 0.05  # of cosine: a word's match counts less by e for each such step below its best match
_ORDER = 0.15  # the share of a match that is lost from one end of a sentence to the other
_RIDGE = 0.05
_MARGIN, _CLOSENESS = 0.15, 0.45  # the least lead over another task, and cosine with a wording, to be sure
_OWN_SHARE, _CODE_LENGTH = 0.3, 2.0  # the first keeps apart tasks that have the same words
_ALIKE = 0.3  # of the furthest tasks' distance
_REMEMBERED = 4096


class Reading(NamedTuple):
    task: int
    """The position among the policy's tasks."""
    doubt: str | None = None
    """An alarm, if the sentence is far from all that it learned, or as near to one task as to another."""


class SentenceReader:
    """The text encoder is loaded only for a sentence that is no learned wording, and encodes each once."""

    def __init__(self, info: PolicyInfo) -> None:
        self._info = info
        self._tasks = np.array([at for at, task in enumerate(info.tasks) for _ in task.wordings])
        self._tokens: list[np.ndarray] = []  # of each wording, as unit vectors
        self.alike = np.eye(len(info.tasks), dtype=bool)
        """Tasks x tasks: whether the policy acts the same for both, so that either would do."""
        self._encoder: TextEncoder | None = None
        self._stored: Path | None = None
        self._readings: dict[str, Reading] = {}

    def read(self, sentence: object) -> Reading:
        if sentence is None:
            raise self._info.no_sentence()
        if not (isinstance(sentence, str) and sentence in self._readings):
            text = checked_sentence(sentence, f"The observation's {TASK}")
            if len(self._readings) == _REMEMBERED:
                self._readings.clear()
            known = self._info.task_number(text)
            self._readings[str(sentence)] = self._interpret(text) if known is None else Reading(known)
        return self._readings[str(sentence)]

    def fit(self, earlier: "SentenceReader | None" = None) -> np.ndarray:
        """Encode the wordings. Return tasks x CODE_SIZE, in which tasks that share words lie closer.

        `earlier` is that of a run to start from, whose copy of the text encoder is used.
        """
        count = len(self._info.tasks)
        kernel = np.eye(count)
        if self._info.text_encoder != ONE_HOT:
            self._stored = earlier._stored if earlier else None
            self._tokens = [self._encode(text) for task in self._info.tasks for text in task.wordings]
            means = np.stack([self._centred[self._tasks == task].mean(0) for task in range(count)])
            shared = means @ means.T
            kernel = _OWN_SHARE * kernel + (1 - _OWN_SHARE) * shared / max(shared.diagonal().mean(), 1e-9)
        values, axes = np.linalg.eigh(kernel)
        spare = np.random.default_rng(0).normal(0, CODE_SIZE**-0.5, (count, CODE_SIZE))
        basis = np.vstack([np.eye(CODE_SIZE), spare])[:count]
        return _CODE_LENGTH * (axes * np.sqrt(values) @ axes.T) @ basis

    def note_behaviour(self, chunks: np.ndarray) -> None:
        """Find the tasks that are one, from the policy's chunks on the same samples: tasks x numbers."""
        distances = np.stack([np.abs(chunks - own).mean(1) for own in chunks])
        self.alike = distances <= _ALIKE * distances.max()
        self._readings.clear()

    def load_encoder(self) -> TextEncoder | None:
        """This takes seconds, so a server does it before any robot waits."""
        if self._encoder is None and self._info.text_encoder not in (None, ONE_HOT):
            self._encoder = open_text_encoder(str(self._info.text_encoder), self._stored)
        return self._encoder

    def save(self, partial: Path) -> None:
        """Write into a checkpoint's folder. Checkpoints share the text encoder by hard links."""
        if not self._tokens:
            return
        lengths = np.array(list(map(len, self._tokens)))
        arrays = {"tokens": np.vstack(self._tokens), "lengths": lengths, "alike": self.alike}
        write_tensors(partial / _WORDS_FILE, {name: torch.from_numpy(each) for name, each in arrays.items()})
        if self._stored:
            shutil.copytree(self._stored, partial / _ENCODER_FOLDER, copy_function=_link_or_copy)
        elif self._encoder:
            store_text_encoder(self._encoder, partial / _ENCODER_FOLDER)

    def stored_in(self, checkpoint: Path) -> None:
        """Take the text encoder from this checkpoint from now on, as an older one may be deleted."""
        self._stored = checkpoint / _ENCODER_FOLDER

    def load(self, checkpoint: Path) -> None:
        if self._info.text_encoder in (None, ONE_HOT):
            return
        stored = {name: each.numpy() for name, each in read_tensors(checkpoint / _WORDS_FILE).items()}
        tokens, lengths, alike = (stored.get(name, np.zeros(0)) for name in ("tokens", "lengths", "alike"))
        whole = lengths.shape == self._tasks.shape and tokens.shape[:-1] == (lengths.sum(),)
        if not (whole and alike.shape == self.alike.shape):
            raise RobotstackError(
                f"{checkpoint / _WORDS_FILE} is not of this policy. Restore it from a copy."
            )
        self._tokens, self.alike = np.split(tokens, lengths.cumsum()[:-1]), alike
        self.stored_in(checkpoint)

    def _interpret(self, sentence: str) -> Reading:
        info = self._info
        if not self._tokens:
            raise RobotstackError(
                f"This policy has no text encoder, and {sentence!r} is none of its wordings. {info.task_list}"
            )
        tokens = self._encode(sentence)
        scores = (self._matches(tokens) - self._learned.mean(0)) @ self._regression
        together = self.alike @ scores
        own = self.alike[together.argmax()]
        task = int(np.where(own, scores, -np.inf).argmax())
        lead = together.max() - np.where(own, -np.inf, together).max()
        closeness = max(_unit(tokens.mean(0)) @ _unit(each.mean(0)) for each in self._tokens)
        if lead >= _MARGIN and closeness >= _CLOSENESS:
            return Reading(task)
        return Reading(task, f"{UNSURE}: it would take {sentence!r} for {info.tasks[task].sentence!r}.")

    def _encode(self, sentence: str) -> np.ndarray:
        encoder = self.load_encoder()
        assert encoder
        tokens = np.asarray(encoder(sentence), np.float32)
        if tokens.ndim != 2 or not tokens.size or not np.isfinite(tokens).all():
            raise RobotstackError(
                f"The text encoder {self._info.text_encoder} must return finite tokens x numbers, "
                f"and gave the shape {tokens.shape} for {sentence!r:.80}."
            )
        return _unit(tokens)

    def _matches(self, tokens: np.ndarray) -> np.ndarray:
        """Return how strongly the sentence has each token of each learned wording."""
        words, places = self._vocabulary
        cosines = (tokens @ words.T).clip(min=0)
        rivalry = np.exp((cosines - cosines.max(1, keepdims=True)) / _RIVALRY)
        return (cosines * rivalry * (1 - _ORDER * np.abs(_places(tokens)[:, None] - places))).max(0)

    @cached_property
    def _vocabulary(self) -> tuple[np.ndarray, np.ndarray]:
        return np.vstack(self._tokens), np.concatenate(list(map(_places, self._tokens)))

    @cached_property
    def _learned(self) -> np.ndarray:
        return np.stack(list(map(self._matches, self._tokens)))

    @property
    def _centred(self) -> np.ndarray:
        return self._learned - self._learned.mean(0)

    @cached_property
    def _regression(self) -> np.ndarray:
        """Return the ridge regression from matches to tasks, which ignores words that all tasks have."""
        centred, wanted = self._centred, np.eye(len(self.alike))[self._tasks]
        kernel = centred @ centred.T
        kernel += (_RIDGE * kernel.diagonal().mean() + 1e-9) * np.eye(len(kernel))
        return centred.T @ np.linalg.solve(kernel, wanted - wanted.mean(0))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-9)


def _places(tokens: np.ndarray) -> np.ndarray:
    return np.linspace(0, 1, len(tokens))


def _link_or_copy(source: str, copy: str) -> None:
    with suppress(OSError):
        return Path(copy).hardlink_to(source)
    shutil.copyfile(source, copy)
    return None
