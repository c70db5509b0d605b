"""The preprocessing of Hu et al. 2023 and of Burns et al. 2023."""

from dataclasses import replace

from robotstack.encoders.config import EncoderConfig

SEEN_SIDE = 224  # pixels a side, in both papers
_BURNS_RENDERED = 256


def under_protocol(config: EncoderConfig, protocol: str | None, crop: bool) -> EncoderConfig:
    """Hu shows every encoder the whole frame. Burns shows some only the centre: those with `crop`."""
    if protocol not in ("hu", "burns"):
        return config
    size = config.preprocessing.size or (SEEN_SIDE, SEEN_SIDE)  # a network that takes one size keeps it
    if protocol == "hu":
        preprocessing = replace(config.preprocessing, size=size, interpolation="bilinear")
    else:
        crop_from = max(size) * _BURNS_RENDERED // SEEN_SIDE if crop else None
        preprocessing = replace(config.preprocessing, size=size, crop_from=crop_from)
    return replace(config, preprocessing=preprocessing)
