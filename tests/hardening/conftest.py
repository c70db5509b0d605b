import pytest

from robotstack.training.hardening.harden import harden
from tests.hardening import scenes
from tests.training.runs import train_act


@pytest.fixture(scope="session")
def tabletop(tmp_path_factory):
    return scenes.write(tmp_path_factory.mktemp("tabletop"))


@pytest.fixture(scope="session")
def plain(tabletop, tmp_path_factory):
    return train_act(tabletop, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def hardened(plain, tabletop, tmp_path_factory):
    return harden(plain, None, tmp_path_factory.mktemp("hardened"), steps=400, correct_steps=20, tune_steps=0)
