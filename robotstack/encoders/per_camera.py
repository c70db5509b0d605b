"""This module holds what joins the names of a per-camera encoder's backbones."""

from robotstack.encoders.timm_models import SEPARATOR as SEPARATOR
