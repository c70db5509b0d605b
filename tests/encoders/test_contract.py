"""What every encoder promises, on each architecture of the catalogue and on transformers' kinds of model."""

import pytest
import torch
import transformers

from robotstack import RobotstackError, make_encoder
from robotstack.core.config import from_plain, to_plain
from robotstack.encoders.catalogue import catalogue
from robotstack.encoders.config import EncoderConfig
from robotstack.encoders.factory import build_encoder, named_config
from tests.encoders.authors import normalised, pictures
from tests.marks import cases

ROWS = {row.architecture: name for name, row in reversed(catalogue().items())}
SMALL = {"resnet18", "convnet", "dinov2_reg_vits14", "dinov3_vits16"}
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
HF = {
    "vit": TINY,
    "vit_mae": TINY,
    "clip_vision_model": TINY,
    "dinov2_with_registers": TINY,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
}


@pytest.fixture(scope="module", params=[*cases(ROWS.values(), SMALL), *(f"hf:{kind}" for kind in HF)])
def encoder(request, tmp_path_factory):
    torch.manual_seed(0)
    if not request.param.startswith("hf:"):
        return build_encoder(named_config(request.param))
    kind, folder = request.param.removeprefix("hf:"), tmp_path_factory.mktemp("model")
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **HF[kind])).save_pretrained(
        folder
    )
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1]}'
    )
    return make_encoder(f"hf:{folder}")


@pytest.mark.parametrize("size", [(64, 96), (75, 50)])
def test_gives_a_vector_a_grid_and_attention_at_any_size(encoder, size):
    images = pictures(2, size)
    tokens = encoder.tokens(images)
    assert tokens.shape == (2, *encoder.grid(size), encoder.token_dim) and tokens.isfinite().all()
    assert encoder.pooled(images).shape == (2, encoder.pooled_dim)
    torch.testing.assert_close(encoder.tokens(images[1:]), tokens[1:], atol=1e-3, rtol=1e-3)
    if encoder.patch is None:
        with pytest.raises(RobotstackError, match="no attention"):
            encoder.attention(images)
    else:
        attention = encoder.attention(images)
        assert attention.shape[2:] == encoder.grid(size)
        torch.testing.assert_close(attention.sum((2, 3)), torch.ones(attention.shape[:2]))


def test_takes_alohas_whole_frame(encoder):
    rows, columns = encoder.tokens(pictures(1, (480, 640))).shape[1:3]
    assert (rows, columns) == encoder.grid((480, 640))
    squashes = encoder.config.name == "convnet"  # to DrQ-v2's 84 pixels a side
    assert columns / rows == pytest.approx(1 if squashes else 4 / 3, abs=0.03)


def test_training_mode_changes_nothing(encoder):
    images, before = pictures(2, (64, 64)), encoder.fingerprint()
    assert torch.equal(encoder.train().pooled(images), encoder.eval().pooled(images))
    assert encoder.fingerprint() == before and not any(p.requires_grad for p in encoder.parameters())


def test_its_stored_config_builds_it_again(encoder):
    again = build_encoder(from_plain(EncoderConfig, to_plain(encoder.config), "config"))
    again.load_state_dict(encoder.state_dict())
    assert torch.equal(again.pooled(pictures(1, (64, 64))), encoder.pooled(pictures(1, (64, 64))))


def test_refuses_frames_that_were_scaled_or_transposed(encoder):
    for bad in (pictures(1).float(), pictures(1).permute(0, 3, 1, 2), pictures(1)[0], pictures(1).numpy()):
        with pytest.raises(RobotstackError, match="uint8 tensor"):
            encoder.pooled(bad)


@pytest.mark.parametrize(
    ("name", "protocol", "crops"),
    [
        ("r3m", "burns", True),
        ("mocov3_vits16", "burns", True),
        ("dino_vits16", "burns", False),
        ("r3m", "hu", False),
    ],
)
def test_a_protocol_shows_the_centre_or_the_whole_frame(name, protocol, crops):
    images = pictures(1, (256, 256))
    whole = torch.nn.functional.interpolate(normalised(images), 224, mode="bilinear", antialias=True)
    expected = normalised(images)[:, :, 16:240, 16:240] if crops else whole
    seen = build_encoder(named_config(name, protocol)).preprocess(images)
    torch.testing.assert_close(seen, expected, atol=1e-4, rtol=0)
