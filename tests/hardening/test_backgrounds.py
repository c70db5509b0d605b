import numpy as np
import pytest
import torch

from robotstack.vision.empty_scene import estimate_empty_scene
from robotstack.vision.frame_sample import CommonColours, FrameSample, KnownScene, foreground_finder
from robotstack.vision.images import to_frame, to_image
from tests.hardening import scenes


def footage(draw, episodes=12):
    frames = [draw(seed, row) for seed in range(episodes) for row in range(scenes.ROWS)]
    return FrameSample(
        torch.from_numpy(np.stack(frames)),
        torch.arange(episodes).repeat_interleave(scenes.ROWS),
        torch.zeros(len(frames), 0),
    )


def noisy(seed, row):
    random = np.random.default_rng([seed, row])
    image = scenes.frame(seed, row) * random.uniform(0.85, 1.1) + random.normal(0, 4, (*scenes.SIZE, 3))
    return image.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("draw", [scenes.frame, noisy])
def test_the_empty_scene_lacks_an_arm_that_hovers_for_most_of_the_time(draw):
    frames = footage(draw).frames
    uncovered = np.s_[:, 12:]  # the rest of the arm never moves
    assert frames.median(0).values[24, 18].min() > 180
    assert (
        np.abs(to_frame(estimate_empty_scene(frames)).numpy().astype(int) - scenes.empty())[uncovered].max()
        < 14
    )


@pytest.mark.parametrize("draw", [scenes.frame, noisy])
def test_a_fixed_cameras_foreground_is_the_block(draw):
    finder = foreground_finder(footage(draw))
    wanted = np.zeros(scenes.SIZE, bool)
    wanted[scenes.block_place(77)] = True
    assert isinstance(finder, KnownScene)
    assert np.array_equal(finder(to_image(scenes.frame(77)[None]))[0, 0].numpy() > 0, wanted)


def test_a_moving_cameras_foreground_is_what_has_a_rare_colour():
    image = scenes.frame(77)
    kept = CommonColours(footage(scenes.frame).frames)(to_image(image[None]))[0, 0]
    assert kept[scenes.block_place(77)].all()
    assert not kept[image[..., 1] == 90].any()


def test_a_wrist_camera_has_no_fixed_view():
    assert footage(scenes.wrist_frame).fixed_view() == []
    assert not footage(scenes.wrist_frame).stands_still()


def test_a_camera_that_is_set_up_anew_for_each_episode_has_none():
    def draw(seed, row):
        return scenes.slid(scenes.frame(seed, row), 2 * (seed % 4) - 3, 2 * (seed // 4) - 2)

    assert footage(draw).fixed_view() == []


def test_a_camera_whose_scene_is_rearranged_for_each_episode_has_none():
    def draw(seed, row):
        image = scenes.frame(seed, row)
        tiles = np.random.default_rng(seed).integers(40, 250, (4, 5, 3), np.uint8)
        image[8:40, 12:52] = tiles.repeat(8, 0).repeat(8, 1)
        image[:4], image[-4:] = tiles[0, 0], tiles[0, 1]
        return image

    assert footage(draw).fixed_view() == []


@pytest.mark.parametrize(("bump", "view"), [(3, range(3, 12)), (6, range(6, 12)), (8, range(8))])
def test_a_bumped_camera_has_the_view_of_most_episodes_or_of_the_later_ones(bump, view):
    def draw(seed, row):
        return scenes.slid(scenes.frame(seed, row), 2, -3) if seed >= bump else scenes.frame(seed, row)

    assert footage(draw).fixed_view() == list(view)


def test_a_view_that_keeps_coming_and_going_is_no_bump():
    def draw(seed, row):
        return scenes.frame(seed, row) if seed % 3 else scenes.slid(scenes.frame(seed, row), 2, -3)

    assert footage(draw).fixed_view() == []
