import io
import os
import sys
import threading

import numpy as np
import pytest

from robotstack.core import cues
from robotstack.core.cues import Cue, Cues, large_letters


class Screen(io.StringIO):
    """A terminal that takes nothing until it is let."""

    def __init__(self):
        super().__init__()
        self.flowing = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        assert self.flowing.wait(60)
        return super().write(text)


def give(monkeypatch, cue, **options):
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    Cues(**options).give(cue)
    assert screen.getvalue() == ""  # it has returned, though the terminal is stuck
    screen.flowing.set()
    for worker in (cues._screen, cues._speaker):
        worker.submit(int).result()
    return screen.getvalue()


@pytest.mark.parametrize("sound", [True, False])
def test_a_stuck_terminal_delays_only_the_cue_and_the_bell_stands_in_for_a_speaker(monkeypatch, sound):
    monkeypatch.setenv("PATH", "")
    shown = give(monkeypatch, Cue.START, sound=sound)
    assert shown.count("\a") == sound and shown.count("#") > 60


def test_the_player_is_sent_the_notes(monkeypatch, tmp_path):
    (tmp_path / "aplay").write_text(f"#!/bin/sh\ncat > {tmp_path}/sound\n")
    (tmp_path / "aplay").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(cues, "_PATIENCE", 60)
    assert "\a" not in give(monkeypatch, Cue.SAVED)
    notes = np.fromfile(tmp_path / "sound", "<i2").reshape(3, -1)
    pitches = np.fft.rfftfreq(notes.shape[1], 1 / 22_050)[np.abs(np.fft.rfft(notes)).argmax(axis=1)]
    assert pitches == pytest.approx([523, 659, 784], abs=5)


@pytest.mark.parametrize(("width", "large"), [(40, False), (78, True), (200, True)])
def test_the_words_fit_the_terminal(width, large):
    lines = large_letters("SAVED 120/500", width)
    assert max(map(len, lines)) <= width and (len(lines) > 5) == large
