"""What every encoder promises, on each architecture of the catalogue and on transformers' kinds of model."""

import pytest
import torch
import transformers

from robotstack import make_encoder
from robotstack.encoders.catalogue import catalogue
from robotstack.encoders.factory import build_encoder, named_config
from robotstack.testing.encoder import EncoderContract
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


class TestBuiltInEncoders(EncoderContract):
    pass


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
