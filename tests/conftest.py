import os

import pytest
from hypothesis import settings

# Tests run in parallel, and threads on top of that only slow them down.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests, and the commands that they start, keep out of the user's cache."""
    os.environ["ROBOTSTACK_CACHE"] = str(tmp_path_factory.mktemp("cache"))
