"""This module gives sounds and large words to an operator whose eyes are on the robot. Nothing waits."""

import enum
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.text import Text

from robotstack.core.messages import notify

_SAMPLE_RATE = 22_050
_NOTE_SECONDS = 0.12
_LETTER_SIZE = 11  # which makes capitals 8 lines high
_PATIENCE = 1.0  # seconds, for a terminal or a loudspeaker that is stuck

# A terminal blocks its writer after Ctrl-S, and so does SSH on a bad line.
_screen, _speaker = ThreadPoolExecutor(1), ThreadPoolExecutor(1)


class Cue(enum.Enum):
    """A cue's name is shown in this colour, with these notes in Hz, or with this many bells."""

    START = "blue", (660, 990), 1
    SAVED = "green", (523, 659, 784), 2
    DISCARDED = "yellow", (440, 294), 3
    FAULT = "red", (220, 0, 220, 0, 220), 5
    SQUEEZE = "yellow", (587,), 0
    YOURS = "magenta", (880, 0, 880), 1
    POLICY = "blue", (784, 523), 2


def notify_soon(message: str) -> None:
    """Show a notice without waiting for the terminal, as the control loop must."""
    _screen.submit(notify, message)


def finish_notices() -> None:
    """Wait until what has been asked for is on the screen. Call it only outside the control loop."""
    wait([_screen.submit(lambda: None)], _PATIENCE)


class Cues:
    """This gives cues, unless standard error is no terminal."""

    def __init__(self, sound: bool = True) -> None:
        self._watched, self._sound = sys.stderr.isatty(), sound

    def give(self, cue: Cue, detail: str = "") -> None:
        if self._watched:
            _screen.submit(_show, cue, detail)
            if self._sound:
                _speaker.submit(_play, cue)


def large_letters(words: str, width: int) -> list[str]:
    """Return lines of text that draw these words, or the words themselves where that would not fit."""
    font = ImageFont.load_default(_LETTER_SIZE)
    image = Image.new("1", (_LETTER_SIZE * len(words), 2 * _LETTER_SIZE))
    ImageDraw.Draw(image).text((0, 0), words, 1, font)
    pixels = np.array(image.crop(image.getbbox()))
    if pixels.shape[1] > width:
        return [words]
    pixels = pixels.repeat(min(width // pixels.shape[1], 2), axis=1)  # a cell is twice as high as wide
    return ["".join(row) for row in np.where(pixels, "#", " ")]


def _show(cue: Cue, detail: str) -> None:
    console, colour = Console(stderr=True), cue.value[0]
    lines = ["", *large_letters(f"{cue.name} {detail}".strip(), console.width - 2), ""]
    text = Text("\n".join(line.center(console.width) for line in lines), f"bold bright_white on {colour}")
    text.highlight_regex("#+", "on bright_white")
    console.print(text)


def _play(cue: Cue) -> None:
    """Play a cue through ALSA, which reaches the robot's loudspeaker even over SSH, or else on the bell."""
    _, notes, bells = cue.value
    times = np.arange(round(_NOTE_SECONDS * _SAMPLE_RATE)) / _SAMPLE_RATE
    wave = np.concatenate([np.sin(2 * np.pi * note * times) * np.hanning(len(times)) for note in notes])
    if shutil.which("aplay"):
        with suppress(subprocess.SubprocessError):
            subprocess.run(
                ["aplay", "--quiet", "--format=S16_LE", f"--rate={_SAMPLE_RATE}", "--file-type=raw"],
                input=(wave * 24_000).astype("<i2").tobytes(),
                capture_output=True,
                check=True,
                timeout=len(wave) / _SAMPLE_RATE + _PATIENCE,
            )
            return
    for _ in range(bells):
        print("\a", end="", file=sys.stderr, flush=True)
        time.sleep(2 * _NOTE_SECONDS)
