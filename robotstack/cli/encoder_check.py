"""`robotstack encoder check`."""

from robotstack.cli.parsing import command


@command
def main(name: str, /, weights: str | None = None) -> None:
    """Download an encoder's weights, load them strictly, and compare its features with a reference.

    Args:
        name: A name from `robotstack list encoders`, timm:NAME or hf:REPO.
        weights: A local file to load in place of the download.
    """
    from robotstack.encoders.check import check_encoder

    print(check_encoder(name, weights))
