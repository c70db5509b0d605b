import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run in parallel, and threads on top of that only slow them down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests also call onnxruntime and the hub's client directly. Each reads its switch as it is imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

SLOW_TIME_LIMIT = 3600  # seconds; pyproject.toml has the limit of the other tests


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(SLOW_TIME_LIMIT))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests, and the commands that they start, keep out of the user's cache."""
    os.environ["ROBOTSTACK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def use_plugins(monkeypatch):
    """Call it with plug-in files. They, and whatever else the test registers, are forgotten afterwards."""
    from robotstack.core import plugins, registry

    for names in (each for each in vars(registry).values() if isinstance(each, registry.Registry)):
        monkeypatch.setattr(names, "_entries", dict(names))
    monkeypatch.setattr(plugins, "_loaded", dict(plugins._loaded))
    files = []

    def use(*paths):
        files.extend(Path(path).resolve() for path in paths)
        monkeypatch.setenv(plugins.VARIABLE, os.pathsep.join(map(str, files)))

    yield use
    for name, module in list(sys.modules.items()):
        if vars(module).get("__file__") in map(str, files):
            del sys.modules[name]
