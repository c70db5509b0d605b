"""`robotstack list encoders`."""

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_listing


@command
def main(json: bool = False) -> None:
    """List the named vision encoders. timm:NAME, hf:REPO and scratch:TIMM_NAME work too.

    Args:
        json: Print a list of objects, with each encoder's source, preprocessing and published scores.
    """
    from robotstack.core.config import to_plain
    from robotstack.encoders.catalogue import catalogue

    rows = [{"name": name, **to_plain(row)} for name, row in catalogue().items()]
    print_listing(rows, ["name", "title", "size", "papers", "checked", "licence"], json)
    if not json:
        print(
            "\nCHECKED: `weights` if the real file's features match a reference, `layout` if only a made-up"
        )
        print("file of the same layout has been loaded. `robotstack encoder check NAME` checks the real one.")
