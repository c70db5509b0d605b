"""Which keys answer a question, on a keyboard whose time the test controls."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robotstack.core import terminal


class NobodyAnswers(Exception):
    pass


def ask(typed):
    """`typed` are pairs of a time and a key. The question is put at 0. Returns the answer and its time."""
    waiting, clock = sorted(typed), SimpleNamespace(now=0.0)

    def select(descriptors, _, __, timeout):
        due = waiting[0][0] if waiting else math.inf
        clock.now = max(clock.now, min(due, clock.now + timeout))
        return [descriptors] if due <= clock.now else [[]]

    def read(descriptor, size):
        if not waiting:
            raise NobodyAnswers
        clock.now = max(clock.now, waiting[0][0])
        count = min(size, sum(time <= clock.now for time, _ in waiting))
        return "".join(waiting.pop(0)[1] for _ in range(count)).encode()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(terminal, "select", SimpleNamespace(select=select))
        patch.setattr(terminal, "os", SimpleNamespace(read=read, isatty=lambda descriptor: True))
        patch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now))
        try:
            return terminal.Terminal().choose("Well?", {"b": "go", "\n": "go", "q": "quit"}), clock.now
        except NobodyAnswers:
            return None, clock.now


def held(key, pressed_at, delay, rate, seconds):
    """As a keyboard types a key that is down: once, and after a delay at a steady rate."""
    return [(pressed_at + after, key) for after in (0, *np.arange(delay, delay + seconds, 1 / rate))]


@given(st.floats(-3, 0.6), st.floats(0.2, 2), st.floats(10, 50), st.floats(0.3, 9))
def test_a_key_that_was_down_before_the_question_never_answers_it(pressed_at, delay, rate, seconds):
    repeats = held("b", pressed_at, delay, rate, seconds)
    assert ask(repeats)[0] is None
    fresh = max(repeats[-1][0], 0) + 0.75
    assert ask([*repeats, (fresh, "b")]) == ("go", pytest.approx(fresh + 0.7))


def test_an_answer_that_is_held_down_or_taken_back_does_not_count():
    assert ask(held("b", 1, 0.5, 30, 2))[0] is None
    assert ask([(1, "\n"), (1.3, "d")])[0] is None


@pytest.mark.parametrize("keys", ["b", "bb", "b\n", "\n\n", "xb"])
def test_a_bounce_or_an_added_enter_still_answers(keys):
    assert ask([(1 + 0.01 * place, key) for place, key in enumerate(keys)])[0] == "go"


@pytest.mark.parametrize("at", [-1, 0.3, 1.2, 1.9])
def test_q_counts_at_once_whenever_it_is_typed(at):
    assert ask([(1.5, "b"), (at, "q")]) == ("quit", max(at, 0))
