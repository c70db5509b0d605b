import numpy as np
import pytest
import torch

from robotstack.training.hardening.labels import furniture_of, label, objects_at_start
from robotstack.vision.empty_scene import estimate_empty_scene, find_furniture, find_table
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
    assert footage(scenes.wrist_frame).view is None


def slides(sample):
    """Return each episode's motion, in pixels down and to the right."""
    return (sample.view.motions[sample.starts][:, [1, 0]] * max(scenes.SIZE) / 2).numpy()


def test_views_a_few_pixels_apart_are_lined_up():
    true = np.array([(2 * (seed % 3) - 2, 2 * (seed // 4) - 2) for seed in range(12)])
    sample = footage(lambda seed, row: scenes.slid(noisy(seed, row), *true[seed]))
    assert np.abs(slides(sample) - true).max() < 0.6
    scene = to_frame(estimate_empty_scene(sample.lined_up(sample.view).frames)).numpy()
    assert np.abs(scene.astype(int) - scenes.empty())[:, 14:].mean() < 5
    assert isinstance(foreground_finder(sample), CommonColours)


@pytest.mark.parametrize(("bump", "usual"), [(3, np.s_[3:]), (8, np.s_[:8])])
def test_a_bumped_camera_has_the_view_of_most_episodes(bump, usual):
    def draw(seed, row):
        return scenes.slid(scenes.frame(seed, row), 2, -3) if seed >= bump else scenes.frame(seed, row)

    found = slides(footage(draw))
    assert not found[usual].any()
    assert np.abs(found[-1] - found[0] - (2, -3)).max() < 0.5


def test_a_scene_that_is_all_new_in_each_episode_has_no_view():
    def draw(seed, row):
        return np.random.default_rng(seed).integers(40, 250, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)

    assert footage(draw).view is None


def test_an_object_that_barely_moves_leaves_no_ghost():
    def draw(seed, row):
        image = scenes.frame(seed, row, block=False)
        image[12 + seed % 2 : 18 + seed % 2, 40 + seed % 3 : 46 + seed % 3] = scenes.RED
        return image

    scene = to_frame(estimate_empty_scene(footage(draw).frames)).numpy()
    assert np.abs(scene[10:20, 38:50].astype(int) - 90).max() < 20


def test_dark_arms_are_not_painted_into_a_pale_table_on_a_dark_floor():
    def draw(seed, row):
        image = scenes.empty((220, 215, 200))
        top = np.random.default_rng([seed, row]).integers(2, 40)
        image[top : top + 7] = 15
        return image

    scene = to_frame(estimate_empty_scene(footage(draw).frames)).numpy()
    assert np.abs(scene.astype(int) - scenes.empty((220, 215, 200))).max() < 10


def test_vivid_things_at_the_edge_are_furniture_but_an_object_and_a_vivid_table_are_not():
    image, red = torch.full((3, 60, 80), 0.5), torch.tensor([0.9, 0.1, 0.1])[:, None, None]
    image[:, :10, :12] = image[:, 11:16, :6] = image[:, 30:35, 40:45] = red
    found = find_furniture(image)
    assert found[:10, :12].all() and found[11:16, :6].all() and not found[20:].any()
    assert not find_furniture(red.expand(3, 60, 80)).any()


WOOD, GREY = np.array([215, 190, 155]), 185


def wooden(seed, row):
    """A grey arm as bright as the grained table hovers over it. Its shadow and a box differ by episode."""
    grain = 0.85 + 0.15 * np.sin(np.arange(36) / 2)[:, None, None]
    image = scenes.empty(WOOD * grain).astype(float)
    image[scenes.block_place(seed)] = scenes.RED
    image[8 + seed % 4 : 14 + seed % 4, 12:26] *= 0.6
    image[21:27, : 8 + 6 * min(row, 3)] = GREY
    image[43:, 4 * seed : 4 * seed + 8] = 230
    return image.astype(np.uint8)


def test_on_a_wooden_table_the_arm_and_the_block_are_foreground_but_no_shadow_or_box_is():
    sample = footage(wooden)
    scene = estimate_empty_scene(sample.frames)
    assert np.abs(to_frame(scene).numpy()[21:27, 9:28].astype(int) - wooden(0, 0)[21:27, 9:28]).mean() < 4
    furniture = furniture_of(sample, scene)
    labelled = label(sample, scene, furniture, objects_at_start(sample, scene, furniture))
    table = find_table(labelled.scene, labelled.swept > 0)
    wanted = np.zeros(scenes.SIZE, bool)
    wanted[scenes.TABLE] = True
    assert np.array_equal(table[0], wanted)
    for seed in (1, 6):
        mask = labelled.within(table).masks[seed * scenes.ROWS + 5, 0] > 0.5
        assert mask[22:26, 9:25].all() and mask[scenes.block_place(seed)].float().mean() > 0.8
        assert not mask[:20, :27].any() and not mask[43:].any()
