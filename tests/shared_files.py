"""Reference data that is kept beside the checkout, and may not be copied into it."""

from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def shared(name):
    path = CHECKOUT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference data ../shared/{name} is absent")
    return path
