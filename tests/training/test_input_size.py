import pytest

import robotstack as rs
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.training.recipes import make_config, train
from robotstack.training.start import starting_policy
from tests.policies.tiny import RESNET

SETTINGS = {"preset": "fast", "input_size": (64, 96)}


def test_a_run_keeps_the_size_at_which_its_encoder_sees(data, tmp_path):
    run = train(make_config("act", encoder=RESNET, data=data, out=tmp_path, steps=1, **SETTINGS))
    assert rs.load_policy(run).encoder.input_size((480, 640)) == (64, 96)


def test_an_encoder_of_one_size_keeps_it_and_says_so(capsys):
    config, info = (
        make_config("act", encoder="convnet", **SETTINGS),
        PolicyInfo({"top": (48, 64)}, (), ("a",)),
    )
    assert starting_policy(config, info, None, Accelerator("cpu")).encoder.input_size((48, 64)) == (84, 84)
    assert "input_size is not used" in capsys.readouterr().err


def test_a_size_with_no_token_is_refused():
    with pytest.raises(rs.RobotstackError, match="input_size"):
        make_config("act", input_size=(8, 96))
