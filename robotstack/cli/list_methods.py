"""`robotstack list methods`."""

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_listing
from robotstack.core.registry import METHODS


@command
def main(json: bool = False) -> None:
    """List the methods that `robotstack train` takes, those of plug-ins included.

    Args:
        json: Print a list of objects.
    """
    methods = [
        {
            "name": name,
            "title": method.title,
            "summary": method.summary,
            "needs": sorted(method.needs),
            "feature": method.feature,
            "presets": list(method.presets),
            "plugin": METHODS.plugin_of(name),
        }
        for name, method in METHODS.items()
    ]
    print_listing(methods, ["name", "needs", "presets", "summary"], json)
