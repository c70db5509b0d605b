import pytest


def cases(names, quick):
    """Parameters of which only the `quick` ones run by default. The others are marked slow."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
