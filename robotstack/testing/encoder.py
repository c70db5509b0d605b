"""This module checks what every encoder promises. In a pytest file of your own, write:

class TestMyEncoder(EncoderContract):
    @pytest.fixture
    def encoder(self):
        return rs.make_encoder("my_encoder")
"""

import copy

import pytest
import safetensors.torch
import torch
from torch import Tensor

from robotstack.core.config import from_plain, to_plain
from robotstack.core.messages import RobotstackError
from robotstack.encoders.base import Encoder
from robotstack.encoders.config import EncoderConfig
from robotstack.encoders.factory import build_encoder


def _images(count: int, size: tuple[int, int] = (64, 64)) -> Tensor:
    random = torch.Generator().manual_seed(0)
    return torch.randint(0, 256, (count, *size, 3), generator=random, dtype=torch.uint8)


class EncoderContract:
    """A subclass gives the fixture `encoder`. No test changes it, so the fixture may have any scope."""

    @pytest.mark.parametrize("size", [(64, 96), (75, 50)])
    def test_gives_a_vector_and_a_grid_at_any_size(self, encoder: Encoder, size: tuple[int, int]) -> None:
        images = _images(2, size)
        tokens, pooled = encoder.tokens(images), encoder.pooled(images)
        assert tokens.shape == (2, *encoder.grid(size), encoder.token_dim) and tokens.isfinite().all()
        assert pooled.shape == (2, encoder.pooled_dim) and pooled.isfinite().all()
        assert not torch.equal(tokens[0], tokens[1]), "Two images have the same features."
        # An image's features do not depend on the rest of its batch.
        torch.testing.assert_close(encoder.tokens(images[1:]), tokens[1:], atol=1e-3, rtol=1e-3)

    def test_gives_attention_only_if_it_is_a_vit(self, encoder: Encoder) -> None:
        images = _images(2, (75, 50))
        if encoder.patch is None:
            with pytest.raises(RobotstackError, match="no attention"):
                encoder.attention(images)
        else:
            attention = encoder.attention(images)
            assert attention.shape[2:] == encoder.grid((75, 50))
            torch.testing.assert_close(attention.sum((2, 3)), torch.ones(attention.shape[:2]))

    def test_takes_alohas_whole_frame(self, encoder: Encoder) -> None:
        rows, columns = encoder.tokens(_images(1, (480, 640))).shape[1:3]
        assert (rows, columns) == encoder.grid((480, 640))
        if encoder.config.preprocessing.size is None and rows >= 10:
            assert columns / rows == pytest.approx(4 / 3, abs=0.05)

    def test_training_mode_changes_nothing(self, encoder: Encoder) -> None:
        images, before = _images(2), encoder.fingerprint()
        assert torch.equal(encoder.train().pooled(images), encoder.eval().pooled(images))
        assert encoder.fingerprint() == before
        assert not any(parameter.requires_grad for parameter in encoder.parameters())

    def test_fine_tuning_reaches_every_trainable_parameter(self, encoder: Encoder) -> None:
        if not list(encoder.parameters()):
            pytest.skip("It has no parameters.")
        # The trainers use this memory format.
        tuned = copy.deepcopy(encoder).to(memory_format=torch.channels_last)
        tuned.set_trainable(True, "pooled").pooled(_images(1)).square().sum().backward()
        gradients = [parameter.grad for parameter in tuned.parameters() if parameter.requires_grad]
        assert gradients and all(gradient is not None and gradient.isfinite().all() for gradient in gradients)

    def test_a_checkpoint_builds_it_again(self, encoder: Encoder) -> None:
        stored = safetensors.torch.save({name: t.contiguous() for name, t in encoder.state_dict().items()})
        again = build_encoder(from_plain(EncoderConfig, to_plain(encoder.config), "config"))
        again.load_state_dict(safetensors.torch.load(stored))
        advice = "Its features depend on something outside its state_dict. Make that a parameter or a buffer."
        assert torch.equal(again.pooled(_images(1)), encoder.pooled(_images(1))), advice

    def test_refuses_frames_that_were_scaled_or_transposed(self, encoder: Encoder) -> None:
        images = _images(1)
        for bad in (images.float(), images.permute(0, 3, 1, 2), images[0], images.numpy()):
            with pytest.raises(RobotstackError, match="uint8 tensor"):
                encoder.pooled(bad)  # type: ignore[arg-type]
