"""One check says whether a robot, an episode and a policy agree."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robotstack.core.features import DEGREES, ActionSpace, Signature, mismatches, observed_features
from robotstack.core.messages import RobotstackError
from robotstack.data.agreement import minority, require_alike

JOINTS = ("waist", "gripper")
STATED = {
    "joints": JOINTS,
    "cameras": {"top": (48, 64)},
    "state": 3,
    "names": JOINTS,
    "kind": "absolute",
    "rate_hz": 50.0,
    "gripper_action": "horn",
    "device_units": (DEGREES, (0, 100)),
    "task": "a",
}
CHANGES = {
    "joint_names": {"joints": JOINTS[::-1]},
    "image_size": {"cameras": {"top": (64, 48)}},
    "state": {"state": 4},
    "action_names": {"names": JOINTS[::-1]},
    "action_kind": {"kind": "relative"},
    "rate": {"rate_hz": 30.0},
    "gripper_action": {"gripper_action": "opening"},
    "units": {"device_units": (DEGREES, (0, 60))},
    "task": {"task": "b"},
}


def signature(source=None, **changes):
    values = STATED | changes
    features = observed_features(values.pop("joints"), values.pop("cameras"), values.pop("state"))
    task = values.pop("task")
    return Signature("it", features, ActionSpace(**values), task, source=source)


def aspects(needed, offered, **options):
    return {each.aspect for each in mismatches(needed, offered, **options)}


@given(st.sets(st.sampled_from(sorted(CHANGES))), st.booleans())
def test_exactly_what_was_changed_is_found_from_either_side(changed, both_ways):
    other = signature(**{key: value for aspect in changed for key, value in CHANGES[aspect].items()})
    assert aspects(signature(), other, both_ways=both_ways) == changed
    assert aspects(other, signature(), both_ways=both_ways) == changed


def test_what_is_not_stated_agrees_with_anything():
    silent = dict.fromkeys(["state", "kind", "rate_hz", "gripper_action", "device_units", "task"])
    assert not aspects(signature(), signature(**silent), both_ways=True)


def test_spare_features_matter_only_both_ways():
    fewer = signature(cameras={}, joints=(), state=0)
    assert not aspects(fewer, signature())
    assert aspects(fewer, signature(), both_ways=True) == {"cameras", "joints", "state"}


def test_numbered_columns_pass_for_named_ones_in_data_but_never_on_a_robot():
    numbered = signature(joints=("joint_0", "joint_1"), names=("action_0", "action_1"))
    assert not aspects(numbered, signature())
    assert aspects(numbered, dataclasses.replace(signature(), is_robot=True)) == {
        "joint_names",
        "action_names",
    }


def test_the_commonest_kind_of_episode_stays():
    kinds = [signature(rate_hz=rate) for rate in (30.0, None, 50.0, 50.0)]
    assert list(minority(kinds)) == [0]


@pytest.mark.parametrize(
    ("theirs", "advice"),
    [
        (("cam_high", "cam_left_wrist"), "top=cam_high left_wrist=cam_left_wrist`"),
        (("camera_wrist_left", "camera_high"), "top=camera_high left_wrist=camera_wrist_left`"),
        (("cam_high", "cam_top", "left_wrist"), "do not say which camera is which"),
        (("front", "left_wrist"), "do not say which camera is which"),
    ],
)
def test_cameras_are_paired_by_meaning_or_not_at_all(theirs, advice, tmp_path):
    sets = [
        signature(tmp_path / own[0], cameras=dict.fromkeys(own, (8, 8)))
        for own in (("top", "left_wrist"), theirs)
    ]
    with pytest.raises(RobotstackError, match=advice):
        require_alike(sets)
