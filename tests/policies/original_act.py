"""A small ACT with the original's tensor names, built of torch's and torchvision's own layers."""

import math

import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from tests.encoders.authors import normalised

WIDTH, CHUNK, LATENT, SIZE = 32, 3, 4, (64, 96)


def stack(kind, depth, heads):
    return nn.ModuleDict({"layers": nn.ModuleList(kind(WIDTH, heads, 48, 0.0) for _ in range(depth))})


def backbone():
    resnet = torchvision.models.resnet18(norm_layer=FrozenBatchNorm2d)
    body = torchvision.models._utils.IntermediateLayerGetter(resnet, {"layer4": "grid"})
    return nn.ModuleList([nn.ModuleDict({"body": body})])


def grid_positions(rows, columns):
    def waves(place, side):
        angles = [(place + 1) / side * math.tau / 10_000 ** (4 * i / WIDTH) for i in range(WIDTH // 4)]
        return [wave(angle) for angle in angles for wave in (math.sin, math.cos)]

    return torch.tensor([waves(r, rows) + waves(c, columns) for r in range(rows) for c in range(columns)])


class OriginalAct(nn.Module):
    def __init__(self, backbones=1, joints=14, actions=14, heads=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.backbones = nn.ModuleList(backbone() for _ in range(backbones))
        self.transformer = nn.ModuleDict(
            {
                "encoder": stack(nn.TransformerEncoderLayer, 2, heads),
                "decoder": stack(nn.TransformerDecoderLayer, 3, heads),
            }
        )
        self.transformer.decoder.norm = nn.LayerNorm(WIDTH)
        self.encoder = stack(nn.TransformerEncoderLayer, 1, heads)
        self.input_proj = nn.Conv2d(512, WIDTH, 1)
        self.input_proj.weight.data /= 20  # an untrained ResNet's features are large
        self.input_proj_robot_state, self.encoder_joint_proj = (nn.Linear(joints, WIDTH) for _ in range(2))
        self.encoder_action_proj, self.action_head = nn.Linear(actions, WIDTH), nn.Linear(WIDTH, actions)
        self.latent_proj, self.latent_out_proj = nn.Linear(WIDTH, 2 * LATENT), nn.Linear(LATENT, WIDTH)
        self.is_pad_head = nn.Linear(WIDTH, 1)
        self.cls_embed, self.additional_pos_embed, self.query_embed = (
            nn.Embedding(rows, WIDTH) for rows in (1, 2, CHUNK)
        )
        self.register_buffer("pos_table", torch.randn(1, CHUNK + 2, WIDTH))
        for name, parameter in self.transformer.named_parameters():
            if parameter.ndim == 1 and not name.startswith(("decoder.layers.1", "decoder.layers.2")):
                parameter.data += 0.2 * torch.randn_like(parameter)
        random = np.random.default_rng(seed)
        self.stats = {
            f"{name}_{moment}": random.uniform(0.1, 1, size).astype("f4")
            for name, size in (("qpos", joints), ("action", actions))
            for moment in ("mean", "std")
        }

    @torch.no_grad()
    def predict(self, seen, decoder_layers=1):
        qpos = torch.tensor((seen.qpos - self.stats["qpos_mean"]) / self.stats["qpos_std"]).float()
        tokens = [self.latent_out_proj(torch.zeros(1, LATENT)), self.input_proj_robot_state(qpos[None])]
        positions = [self.additional_pos_embed.weight]
        for camera, image in enumerate(seen.images.values()):
            body = self.backbones[camera % len(self.backbones)][0].body
            grid = self.input_proj(body(normalised(torch.from_numpy(image)[None]))["grid"])[0]
            tokens.append(grid.flatten(1).T)
            positions.append(grid_positions(*grid.shape[1:]))
        memory, positions = torch.cat(tokens), torch.cat(positions)
        for layer in self.transformer.encoder.layers:
            memory = layer.norm1(memory + layer.self_attn(memory + positions, memory + positions, memory)[0])
            memory = layer.norm2(memory + layer.linear2(layer.linear1(memory).relu()))
        steps, queries = torch.zeros(CHUNK, WIDTH), self.query_embed.weight
        for layer in self.transformer.decoder.layers[:decoder_layers]:
            steps = layer.norm1(steps + layer.self_attn(steps + queries, steps + queries, steps)[0])
            steps = layer.norm2(steps + layer.multihead_attn(steps + queries, memory + positions, memory)[0])
            steps = layer.norm3(steps + layer.linear2(layer.linear1(steps).relu()))
        actions = self.action_head(self.transformer.decoder.norm(steps)).numpy()
        return actions * self.stats["action_std"] + self.stats["action_mean"]
