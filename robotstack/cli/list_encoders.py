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
    from robotstack.core.registry import ENCODERS
    from robotstack.encoders.catalogue import catalogue

    rows = []
    for name, entry in ENCODERS.items():
        if name in catalogue():
            rows.append({"name": name, **to_plain(catalogue()[name])})
        else:
            plugin = ENCODERS.plugin_of(name)
            title = entry.title or f"From {plugin or 'this program'}"
            row = {"name": name, "title": title, "plugin": plugin, "checked": "plug-in"}
            rows.append({**row, "size": None if json else "-", "papers": [], "licence": "-"})
    print_listing(rows, ["name", "title", "size", "papers", "checked", "licence"], json)
    if not json:
        print(
            "\nCHECKED: `weights` if the real file's features match a reference, `layout` if only a made-up"
        )
        print("file of the same layout has been loaded. `robotstack encoder check NAME` checks the real one.")
