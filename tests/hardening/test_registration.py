"""Against motions that SciPy applies."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from robotstack.vision.images import shrink, to_image
from robotstack.vision.registration import MIN_MATCH, Registration, edge_field, inverse, moved
from tests.hardening import scenes

SIZE = (120, 160)


def room(table, wall=15):
    image = np.full((*SIZE, 3), wall, np.uint8)
    image[25:95, 25:135] = table
    return image


def registration():
    return Registration(edge_field(to_image(room(90))[None])[0])


@pytest.mark.parametrize("seed", range(8))
def test_a_slide_a_roll_and_a_zoom_are_found_on_another_table_in_noise(seed):
    random = np.random.default_rng(seed)
    grain = ndimage.gaussian_filter(random.normal(0, 90, (70, 110, 1)), (1, 3, 0))
    image = room((random.uniform(70, 160, 3) + grain).clip(0, 255), wall=240 if seed % 2 else 15)
    angle, slide = np.radians(random.uniform(-4, 4)), random.uniform(-10, 10, 2)
    zoom = 1 if seed < 4 else random.uniform(0.88, 1.13)
    turn = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    back = np.linalg.inv(turn)  # both are of rows and columns
    centre = (np.array(SIZE) - 1) / 2
    offset = centre - back @ (centre + slide)
    channels = [
        ndimage.affine_transform(image[..., n], back, offset, order=1, mode="nearest") for n in range(3)
    ]
    noisy = (np.stack(channels, 2) + random.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)

    found = registration().align(to_image(noisy))

    places = np.array([[-20, -30], [20, -30], [20, 30], [0, 0]])  # rows and columns from the centre
    ours = moved(torch.tensor(places[:, ::-1] / 80.0), found.motion).numpy()[:, ::-1] * 80
    assert np.abs(ours - (places @ turn.T + slide)).max() < 0.6
    assert found.match > MIN_MATCH


def test_a_motion_s_inverse_brings_points_back():
    motion, points = torch.tensor([0.1, -0.05, 0.1, -0.05, 0.04, 0.12, 0, 0]), torch.rand(9, 2) - 0.5
    torch.testing.assert_close(moved(moved(points, motion), inverse(motion)), points)


def test_another_table_alone_is_no_motion():
    image = room(0)
    image[25:95, 25:135] = np.where(np.arange(70)[:, None, None] // 3 % 2, (200, 120, 40), (120, 60, 20))
    assert not registration().align(to_image(image)).motion.any()


def test_a_covered_lens_matches_nothing():
    noise = np.random.default_rng(0).integers(0, 30, (*SIZE, 3), np.uint8)
    assert registration().align(to_image(noise)).match < MIN_MATCH


def test_a_view_without_edges_is_left_where_it_is():
    found = Registration(torch.zeros(2, *scenes.SIZE)).align(to_image(scenes.frame(0)))
    assert not found.motion.any() and found.match == 1


@pytest.mark.parametrize(
    ("size", "small"), [((240, 320), (120, 160)), ((480, 640), (120, 160)), ((225, 301), (112, 150))]
)
def test_shrinking_takes_the_mean(size, small):
    image = torch.rand(3, *size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        shrink(image), torch.nn.functional.interpolate(image[None], small, mode="area")[0]
    )


def test_a_view_is_lined_up_by_the_table_though_the_floor_has_more_edges_and_less_parallax():
    tiles = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8).repeat(8, 0).repeat(8, 1)

    def view(floor_slide, table_slide):
        image = np.roll(tiles, floor_slide, 1)
        image[28:92, 28 + table_slide : 132 + table_slide] = 128
        return to_image(image)

    table = torch.zeros(1, *SIZE, dtype=torch.bool)
    table[:, 28:92, 28:132] = True
    edges = edge_field(view(0, 0)[None])[0]
    slides = [Registration(edges, known).align(view(3, 5)).motion[0] * 80 for known in (None, table)]
    assert slides[0] < 4 and abs(slides[1] - 5) < 0.5
