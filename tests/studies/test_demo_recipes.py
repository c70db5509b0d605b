import pytest

from robotstack import demo
from robotstack.core.config import read_toml
from robotstack.core.registry import TASKS
from robotstack.demo_recipes import RECIPES_FILE, demo_recipe
from robotstack.training.recipes import make_config, train
from tests.commands import call
from tests.data.recordings import write_dataset
from tests.policies.tiny import RESNET


def test_every_task_has_a_valid_recipe_and_the_last_matching_table_wins():
    for task in TASKS:
        make_config(**demo_recipe(task).train)
    assert {pattern for pattern in read_toml(RECIPES_FILE) if "*" not in pattern} <= set(TASKS)
    cube, insertion = demo_recipe("aloha/transfer_cube"), demo_recipe("aloha/insertion")
    assert (cube.demos, cube.image_size, cube.frame_every) == (100, (240, 320), 50)
    assert insertion.image_size == cube.image_size and insertion.demos > cube.demos


def test_fewer_demonstrations_keep_more_frames_each():
    cube = demo_recipe("aloha/transfer_cube")
    assert [cube.frame_every_for(demos) for demos in (1, 50, 100, 1000)] == [10, 25, 50, 50]
    assert demo_recipe("metaworld/door-open").frame_every_for(1) == 1


@pytest.mark.parametrize(
    ("task", "message"), [("aloha/insertoin", "aloha/insertion"), ("dmc/cartpole_swingup", "expert")]
)
def test_a_task_that_cannot_be_recorded_is_refused_before_any_work(task, message, tmp_path, capsys):
    assert call("demo", "--task", task, "--out", tmp_path / "demo") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "demo").exists()


def test_a_demo_that_has_begun_keeps_its_settings(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    settings = {"data": write_dataset(tmp_path / "data", 2), "out": tmp_path / "run", "encoder": RESNET}
    begun = make_config("act", preset="small", demos=2, steps=1, replay_demos=0, **settings)
    train(begun)
    trained = []
    monkeypatch.setattr(demo, "train", trained.append)
    for stage in ("record", "evaluate"):
        monkeypatch.setattr(demo, stage, lambda *_, **__: None)
    demo.run_demo(tmp_path, encoder=RESNET)
    demo.run_demo(tmp_path, encoder=RESNET, steps=5)
    assert trained[0] == begun and (trained[1].steps, trained[1].model) == (5, begun.model)
