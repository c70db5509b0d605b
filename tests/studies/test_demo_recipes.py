import shutil

import pytest

from robotstack import demo
from robotstack.core.registry import TASKS
from robotstack.demo import recipe_for
from robotstack.policies.runs import read_run
from robotstack.training.recipes import make_config, train
from tests.commands import call
from tests.data.recordings import write_dataset
from tests.policies.tiny import RESNET
from tests.shared_files import CHECKOUT


def test_every_task_has_a_valid_recipe():
    for task in TASKS:
        make_config("act", preset="fast", **recipe_for(task).train)
    cube, insertion = recipe_for("aloha/transfer_cube"), recipe_for("aloha/insertion")
    assert (cube.demos, cube.image_size, cube.frame_every) == (100, (240, 320), 50)
    assert insertion.image_size == cube.image_size and insertion.demos > cube.demos


def test_fewer_demonstrations_keep_more_frames_each():
    cube = recipe_for("aloha/transfer_cube")
    assert [cube.frame_every_for(demos) for demos in (1, 50, 100, 1000)] == [10, 25, 50, 50]
    assert recipe_for("metaworld/door-open").frame_every_for(1) == 1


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


@pytest.mark.parametrize(("release", "run"), [("e36f6d5", "run"), ("83f4491", "plain")])
def test_a_released_demo_continues_with_the_settings_that_it_stored(release, run, tmp_path, monkeypatch):
    def stop(config):
        raise InterruptedError(config)

    (tmp_path / "data").mkdir()
    shutil.copytree(CHECKOUT / "tests/compatibility" / release / "act", tmp_path / run)
    monkeypatch.setattr(demo, "record", lambda *_, **__: None)
    monkeypatch.setattr(demo, "train", stop)
    with pytest.raises(InterruptedError) as stopped:
        demo.run_demo(tmp_path, demos=3)
    (config,), stored = stopped.value.args, read_run(tmp_path / run)["config"]
    assert config.out == tmp_path / run
    assert (config.steps, config.model.width) == (stored["steps"], stored["model"]["width"])
