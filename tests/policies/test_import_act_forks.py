"""Checkpoints as the forks of ACT save them predict what the networks that wrote them do."""

import dataclasses
import errno
import json
import pickle
import re
import shutil
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch

import robotstack as rs
from robotstack.core.files import exclusive_folder
from tests.commands import call, refusal
from tests.formats import so_arms
from tests.marks import cases
from tests.policies.original_act import SIZE, OriginalAct

CAMERAS = ("top", "wrist")
original = cache(OriginalAct)


def observation(joints=14, cameras=CAMERAS):
    random = np.random.default_rng(1)
    images = {name: random.integers(0, 256, (2, 3, 3), "u1").repeat(32, 0).repeat(32, 1) for name in cameras}
    return rs.Observation(qpos=random.uniform(-1, 1, joints), images=images)


def named(model, prefix="model.", without="$^"):
    return {prefix + name: t for name, t in model.state_dict().items() if not re.match(without, name)}


class Source:
    def __init__(self, folder):
        self.folder, self.file, self.run = folder, folder / "policy_best.ckpt", folder / "run"

    def write(self, content, stats, **config):
        torch.save(content, self.file)
        if stats:
            (self.folder / "dataset_stats.pkl").write_bytes(pickle.dumps(stats))
        if config:
            (self.folder / "config.pkl").write_bytes(pickle.dumps({"policy_config": config}))

    def command(self, *flags, path=None, cameras=CAMERAS):
        return (
            "import-act",
            path or self.folder,
            "--cameras",
            *cameras,
            "--image-size",
            *SIZE,
            "--out",
            self.run,
            *flags,
        )

    def assert_predicts(self, expected, *flags, joints=14, cameras=CAMERAS, path=None):
        assert call(*self.command(*flags, path=path, cameras=cameras)) == 0
        policy = rs.load_policy(self.run, device="cpu")
        np.testing.assert_allclose(policy.predict(observation(joints, cameras)), expected, atol=1e-4, rtol=0)
        shutil.rmtree(self.run)
        return policy


@pytest.fixture
def source(tmp_path):
    yield Source(tmp_path)
    shutil.rmtree(tmp_path)  # 45 MB for each ResNet


def test_a_compiled_parallel_policy_in_a_training_checkpoint(source, capsys):
    model = original()
    optimiser = {"state": {0: {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}}}
    state = {
        name.replace("transformer.", "transformer._orig_mod."): t
        for name, t in named(model, "module._orig_mod.model.").items()
    }
    source.write({"model_state_dict": state, "optimizer": optimiser, "epoch": 3}, model.stats)
    assert source.assert_predicts(model.predict(observation())).info.gripper_action == "horn"
    notes = capsys.readouterr().err
    assert all(
        part in notes for part in ("optimizer (2 tensors)", "is_pad_head", "decoder.layers.2", "50 Hz")
    )
    assert "warning" not in notes


def test_act_plus_plus_has_a_backbone_for_each_camera_a_base_and_a_config(source, capsys):
    model = original(backbones=2, actions=16, heads=4)
    expected = model.predict(observation())
    source.write(named(model), model.stats, nheads=4, camera_names=list(CAMERAS))
    policy = source.assert_predicts(expected)
    assert policy.info.action_names[-2:] == ("base_linear_velocity", "base_angular_velocity")
    other = rs.Observation(qpos=np.zeros(14), images={name: np.zeros((*SIZE, 3), "u1") for name in CAMERAS})
    batched = policy(policy.collate([other, observation()]))[1] * policy.action_std + policy.action_mean
    np.testing.assert_allclose(batched.detach(), expected, atol=1e-4)
    policy = source.assert_predicts(expected[:, :14], "--drop-base", "--gripper-action", "opening")
    assert policy.info.gripper_action == "opening"
    assert "--cameras top wrist" in refusal(capsys, *source.command(cameras=CAMERAS[::-1]))
    assert "says 4 heads" in refusal(capsys, *source.command("--heads", 8))
    (source.folder / "config.pkl").unlink()
    assert "each of 2 cameras" in refusal(capsys, *source.command(cameras=["top"]))


def test_a_base_that_never_moved_is_left_out_and_so_is_a_cvae_that_was_never_built(source, capsys):
    model = OriginalAct(actions=16)
    model.stats["action_mean"][14:], model.stats["action_std"][14:] = 0, 0.01
    source.write(named(model, without=r"encoder\."), model.stats)
    policy = source.assert_predicts(model.predict(observation())[:, :14])
    assert policy.info.action_names == policy.info.joint_names
    assert re.search("always 0.*no CVAE", capsys.readouterr().err, re.DOTALL)


@pytest.mark.slow
def test_backbones_that_were_never_called_are_not_used(source):
    model, cameras = original(), (*CAMERAS, "side")
    unused = {name: t for name, t in original(seed=1).state_dict().items() if name.startswith("backbones")}
    copies = {
        name.replace("backbones.0", f"model.backbones.{n}"): t for name, t in unused.items() for n in (1, 2)
    }
    source.write(named(model) | copies, model.stats)
    source.assert_predicts(model.predict(observation(cameras=cameras)), cameras=cameras)


def test_agilex_keeps_positions_apart_and_may_read_the_last_decoder_layer(source, capsys):
    model = OriginalAct()
    model.transformer.decoder.layers[2].norm3.bias.data += 0.3
    state = named(model, without="is_pad_head")
    state["model.latent_pos.weight"], state["model.robot_state_pos.weight"] = state.pop(
        "model.additional_pos_embed.weight"
    ).chunk(2)
    source.write(state, model.stats)
    assert "--decoder-output last" in refusal(capsys, *source.command()) and not source.run.exists()
    source.assert_predicts(model.predict(observation()), "--decoder-output", "first")
    source.assert_predicts(model.predict(observation(), decoder_layers=3), "--decoder-output", "last")


def test_a_moving_average_beside_the_model_must_be_chosen(source, capsys):
    model, average = original(), original(seed=1)
    parameters = {f"model.{name}": tensor.data for name, tensor in average.named_parameters()}
    source.write({"nets": named(model), "ema": parameters}, average.stats)
    message = refusal(capsys, *source.command())
    assert "#nets.model." in message and not source.run.exists()
    source.assert_predicts(average.predict(observation()), path=re.search(r"'([^']*#ema.*?)'", message)[1])


@pytest.mark.parametrize(
    "place", cases(["norm_stats.json", "dataset_stats.pt", "inside"], {"norm_stats.json"})
)
def test_one_arm_with_its_statistics_elsewhere(source, place):
    model = original(joints=7, actions=7)
    nested = {
        theirs: {moment: model.stats[f"{ours}_{moment}"].tolist() for moment in ("mean", "std")}
        for ours, theirs in (("qpos", "state"), ("action", "actions"))
    }
    source.write({"policy": named(model), "norm_stats": nested if place == "inside" else None}, None)
    if place.endswith("json"):
        (source.folder / place).write_text(json.dumps(nested))
    elif place.endswith("pt"):
        torch.save(
            {name: torch.from_numpy(values)[None] for name, values in model.stats.items()},
            source.folder / place,
        )
    policy = source.assert_predicts(model.predict(observation(7)), "--rate", 30, joints=7)
    assert policy.info.rate_hz == 30


@pytest.mark.slow
def test_of_two_statistics_files_the_user_chooses(source, capsys, monkeypatch):
    source.write(named(original()), None)
    assert "--stats" in refusal(capsys, *source.command())
    for name, model in ("a_stats.pkl", original(seed=1)), ("b_stats.pkl", original()):
        (source.folder / name).write_bytes(pickle.dumps(model.stats))
    assert re.search("--stats .*a_stats.* or --stats .*b_stats", refusal(capsys, *source.command()))
    monkeypatch.setenv("HOME", str(source.folder))
    source.assert_predicts(
        original().predict(observation()), "--stats", "~/b_stats.pkl", path="~/policy_best.ckpt#model"
    )


LEROBOT = {
    "encoder.": "vae_encoder.",
    "transformer.": "",
    "backbones.0.0.body.": "backbone.",
    "cls_embed": "vae_encoder_cls_embed",
    "encoder_joint_proj": "vae_encoder_robot_state_input_proj",
    "encoder_action_proj": "vae_encoder_action_input_proj",
    "latent_proj": "vae_encoder_latent_output_proj",
    "pos_table": "vae_encoder_pos_enc",
    "input_proj_robot_state": "encoder_robot_state_input_proj",
    "input_proj.": "encoder_img_feat_input_proj.",
    "latent_out_proj": "encoder_latent_input_proj",
    "additional_pos_embed": "encoder_1d_feature_pos_embed",
    "query_embed": "decoder_pos_embed",
    "action_head": "action_head",
}


def in_lerobots_names(model):
    return {
        f"model.{theirs}{name.removeprefix(ours)}": tensor
        for name, tensor in model.state_dict().items()
        for ours, theirs in LEROBOT.items()
        if name.startswith(ours)
    }


def test_lerobots_act_with_its_statistics_as_buffers(source, capsys):
    model = original()
    state = in_lerobots_names(model)
    for moment, colours in ("mean", [0.485, 0.456, 0.406]), ("std", [0.229, 0.224, 0.225]):
        state[f"normalize_inputs.buffer_observation_state.{moment}"] = torch.tensor(
            model.stats[f"qpos_{moment}"]
        )
        state[f"unnormalize_outputs.buffer_action.{moment}"] = torch.tensor(model.stats[f"action_{moment}"])
        state[f"normalize_inputs.buffer_observation_images_top.{moment}"] = torch.tensor(colours).view(
            3, 1, 1
        )
    safetensors.torch.save_file(state, source.folder / "model.safetensors")
    source.assert_predicts(model.predict(observation(), decoder_layers=3))
    (source.folder / "config.json").write_text('{"normalization_mapping": {"ACTION": "MIN_MAX"}}')
    assert "MIN_MAX" in refusal(capsys, *source.command())


def write_so101(source, units, extremes, arms=1):
    """Returns what it predicts for `observation()` in our units, by converting what goes in and comes out."""
    model = OriginalAct(joints=6 * arms, actions=6 * arms)
    rows = np.tile(so_arms.readings(so_arms.ticks(50), units), arms)
    model.stats = {
        f"{key}_{name}": getattr(rows, name)(0) for key in ("qpos", "action") for name in ("mean", "std")
    }
    stats = {
        f"{key}.{name}": torch.tensor(getattr(rows, name)(0))
        for key in ("observation.state", "action")
        for name in ("mean", "std", *(("min", "max") if extremes else ()))
    }
    safetensors.torch.save_file(in_lerobots_names(model), source.folder / "model.safetensors")
    safetensors.torch.save_file(
        stats, source.folder / "policy_preprocessor_step_3_normalizer_processor.safetensors"
    )
    scale = np.tile([180 / np.pi if units == "degrees" else 200] * 5 + [100], arms)
    zero = np.tile([0 if units == "degrees" else -100] * 5 + [0], arms)
    seen = observation(6 * arms)
    return (
        model.predict(rs.Observation(seen.qpos * scale + zero, seen.images), decoder_layers=3) - zero
    ) / scale


@pytest.mark.parametrize("kind", cases(so_arms.FILES, {"degrees"}))
def test_an_so101_s_checkpoint_shows_its_units_and_fits_that_arm(source, kind):
    arms = 2 if kind == "two arms" else 1
    expected = write_so101(source, "normalised" if kind == "normalised" else "degrees", True, arms)
    info = source.assert_predicts(expected, joints=6 * arms).info
    dataclasses.replace(info, cameras={}).require_fit(so_arms.arm(kind)[0].spec)


def test_an_so101_s_checkpoint_that_does_not_show_its_units_must_be_told(source, capsys):
    expected = write_so101(source, "normalised", extremes=False)
    assert "--units normalised" in refusal(capsys, *source.command())
    assert "--gripper-range" in refusal(
        capsys, *source.command("--units", "degrees", "--joint-names", *"abcde", "jaw")
    )
    info = source.assert_predicts(expected, "--units", "normalised", joints=6).info
    with pytest.raises(rs.RobotstackError, match="shoulder_pan is a fraction of the range -100 to 100"):
        dataclasses.replace(info, cameras={}).require_fit(so_arms.arm("degrees")[0].spec)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"transformer.encoder.norm.weight": torch.ones(32)}, "--pre_norm"),
        ({"latent_proj.weight": torch.ones(4, 32)}, "quantised latent"),
        ({"backbones.0.1.row_embed.weight": torch.ones(50, 16)}, "such as backbones.0.1.row_embed.weight"),
        ({"backbones.0.0.body.layer1.0.se.weight": torch.ones(1)}, "such as backbones.0.layer1.0.se.weight"),
        ({"additional_pos_embed.weight": torch.ones(3, 32)}, "(3, 32), not (2, 32)"),
    ],
)
def test_a_network_that_would_compute_something_else_is_refused(source, capsys, extra, message):
    source.write(named(original(), "") | extra, original().stats)
    assert message in refusal(capsys, *source.command()) and not source.run.exists()


@pytest.mark.slow
def test_an_extra_head_is_left_out_only_on_request(source, capsys):
    source.write(named(original()) | {"model.phase_head.weight": torch.ones(2, 32)}, original().stats)
    assert "--ignore phase_head" in refusal(capsys, *source.command())
    assert "no extra part" in refusal(capsys, *source.command("--ignore", "phase"))
    assert "Leave it out" in refusal(capsys, *source.command("--drop-base"))
    source.assert_predicts(original().predict(observation()), "--ignore", "phase_head")


def test_another_kind_of_policy_is_described(source, capsys):
    source.write({"nets": {"policy.noise_pred_net.weight": torch.ones(2, 3)}}, original().stats)
    assert "nets.policy.noise_pred_net.weight (2, 3) float32" in refusal(capsys, *source.command())


def test_another_architecture_is_told_the_way_that_works_before_any_other_complaint(source, capsys):
    config = {"type": "diffusion", "input_features": {}, "normalization_mapping": {"STATE": "MIN_MAX"}}
    (source.folder / "config.json").write_text(json.dumps(config))
    message = refusal(capsys, *source.command())
    assert "type diffusion" in message and "ws://" in message


def test_cameras_under_other_names_must_keep_their_places(source, capsys):
    source.write({}, None, camera_names=["cam_high", "cam_left_wrist"])
    assert "another order" in refusal(capsys, *source.command(cameras=["left_wrist", "top"]))


def test_weights_that_git_lfs_has_not_fetched(source, capsys):
    source.file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert "`git lfs pull`" in refusal(capsys, *source.command())


def test_a_folder_in_use_is_refused_before_the_weights_are_read(source, capsys):
    source.write({}, original().stats)
    with exclusive_folder(source.run):
        assert "Another robotstack process" in refusal(capsys, *source.command())


@pytest.mark.slow
def test_an_import_that_filled_the_disk_can_be_repeated(source, capsys, monkeypatch):
    def full(tensors):
        raise OSError(errno.ENOSPC, "No space left on device")

    source.write(named(original()), original().stats)
    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save", full)
        assert "space" in refusal(capsys, *source.command())
    source.assert_predicts(original().predict(observation()))
