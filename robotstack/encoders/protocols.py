"""This module holds the side of the frames that both papers show an encoder."""

from robotstack.encoders.config import SEEN_SIDE as SEEN_SIDE
