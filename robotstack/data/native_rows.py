"""This module names the note of a trimmed episode."""

from robotstack.data.episode import FIRST_ROW_NOTE as FIRST_ROW_NOTE
