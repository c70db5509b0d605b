"""The papers' 25 files as their authors' code saves them, written without the catalogue or timm.

Each entry gives a seeded network and the function that turns its state into the file's content.
"""

import argparse
from collections import OrderedDict
from functools import partial

import torch
import torchvision
from torch import nn

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def resnet(outputs=None):
    model = torchvision.models.resnet50(num_classes=outputs or 1)
    model.fc = model.fc if outputs else nn.Identity()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(1, 2)
    return model


class Block(nn.Module):
    def __init__(self, width, heads, layer_scale):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.attn.qkv.weight.data *= 4  # sharp attention, on which the number of heads tells
        layers = {"fc1": nn.Linear(width, 4 * width), "act": nn.GELU(), "fc2": nn.Linear(4 * width, width)}
        self.mlp = nn.Sequential(OrderedDict(layers))
        self.ls1, self.ls2 = (
            nn.ParameterDict({"gamma": torch.rand(width)}) if layer_scale else {"gamma": 1} for _ in range(2)
        )

    def forward(self, tokens):
        query, key, value = self.attn.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1)).unbind(2)
        self.weights = (torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5).softmax(-1)
        mixed = torch.einsum("bhqk,bkhd->bqhd", self.weights, value).flatten(2)
        tokens = tokens + self.ls1["gamma"] * self.attn.proj(mixed)
        return tokens + self.ls2["gamma"] * self.mlp(self.norm2(tokens))


class Vit(nn.Module):
    def __init__(self, width, heads, patch=16, grid=14, layer_scale=False):
        super().__init__()
        self.grid = grid
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + grid**2, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, patch)})
        self.blocks = nn.Sequential(*(Block(width, heads, layer_scale) for _ in range(12)))
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, pixels):
        patches = self.patch_embed.proj(pixels)
        stored = self.pos_embed[:, 1:].unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
        patches = patches + nn.functional.interpolate(stored, patches.shape[2:], mode="bicubic")
        first = (self.cls_token + self.pos_embed[:, :1]).expand(len(pixels), -1, -1)
        return self.norm(self.blocks(torch.cat([first, patches.flatten(2).mT], 1)))[:, 0]


class ClipBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, 12, batch_first=True)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, tokens):
        normed = self.ln_1(tokens)
        tokens = tokens + self.attn(normed, normed, normed)[0]
        hidden = self.mlp.c_fc(self.ln_2(tokens))
        return tokens + self.mlp.c_proj(hidden * torch.sigmoid(1.702 * hidden))


class ClipTower(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 16, 16, bias=False)
        self.class_embedding = nn.Parameter(torch.randn(width))
        self.positional_embedding = nn.Parameter(torch.randn(197, width))
        self.ln_pre, self.ln_post = nn.LayerNorm(width), nn.LayerNorm(width)
        self.transformer = nn.ModuleDict({"resblocks": nn.Sequential(*(ClipBlock(width) for _ in range(12)))})
        self.proj = nn.Parameter(torch.randn(width, 512) / width**0.5)

    def forward(self, pixels):
        first = self.class_embedding.expand(len(pixels), 1, -1)
        tokens = torch.cat([first, self.conv1(pixels).flatten(2).mT], 1) + self.positional_embedding
        return self.ln_post(self.transformer.resblocks(self.ln_pre(tokens))[:, 0]) @ self.proj


def layout(key=None, prefix="", *, spare=(), twin=None, **beside):
    """`spare` names tensors to drop. `twin` is the prefix of a second network, which must not be taken."""

    def content(state):
        tensors = {
            twin + name: tensor.flip(0) if tensor.ndim else tensor for name, tensor in state.items() if twin
        }
        tensors |= {prefix + name: tensor for name, tensor in state.items()}
        tensors |= {name: torch.ones(3, 2) for name in spare}
        return {key: tensors, **beside} if key else tensors

    return content


SMALL_6, SMALL_12, BASE = partial(Vit, 384, 6), partial(Vit, 384, 12), partial(Vit, 768, 12)
ARGS = argparse.Namespace(lr=0.1, model="vit")
MOCO_V3 = partial(layout, "state_dict", "module.base_encoder.", twin="module.momentum_encoder.", epoch=300)
MAE = layout("model", spare=["mask_token", "decoder_embed.weight", "decoder_pos_embed"], args=ARGS)

FILES = {
    "mocov2_rn50": (
        resnet,
        layout(
            "state_dict",
            "module.encoder_q.",
            twin="module.encoder_k.",
            spare=["module.encoder_q.fc.0.weight", "module.queue"],
        ),
    ),
    "swav_rn50": (resnet, layout(None, "module.", spare=["module.projection_head.0.weight"])),
    "simsiam_rn50": (
        resnet,
        layout(
            "state_dict", "module.encoder.", spare=["module.encoder.fc.0.weight", "module.predictor.0.bias"]
        ),
    ),
    "densecl_rn50": (resnet, layout("state_dict", author="OpenSelfSup")),
    "pixpro_rn50": (resnet, layout("model", "module.encoder.", twin="module.encoder_k.", opt=ARGS)),
    "vicregl_rn50": (resnet, layout()),
    "vfs_rn50": (resnet, layout("state_dict", meta={"epoch": 100})),
    "r3m": (resnet, layout("r3m", "module.convnet.", spare=["module.lang_rew.pred.0.weight"])),
    "vip": (partial(resnet, 1024), layout("vip", "module.convnet.")),
    "insup_rn50": (resnet, layout(spare=["fc.weight"])),
    "dino_rn50": (resnet, layout()),
    "mocov3_rn50": (resnet, MOCO_V3(spare=["module.base_encoder.fc.0.weight"])),
    "mocov3_vitb16": (BASE, MOCO_V3(spare=["module.base_encoder.head.0.weight"])),
    "mocov3_vits16": (SMALL_12, MOCO_V3(spare=["module.base_encoder.head.0.weight"])),
    "dino_vitb16": (BASE, layout()),
    "dino_vits16": (SMALL_6, layout()),
    "mae_vitb16": (BASE, MAE),
    "ibot_vitb16": (BASE, layout("state_dict", spare=["head.mlp.0.weight", "masked_embed"])),
    "clip_vitb16": (ClipTower, layout(None, "visual.", spare=["text_projection", "positional_embedding"])),
    "deit_vits16": (SMALL_6, layout("model", spare=["head.weight"])),
    "sin_vits16": (SMALL_6, layout("model", spare=["head.weight"], args=ARGS)),
    "mvp_vitb16": (BASE, MAE),
    "mvp_vits16": (SMALL_12, MAE),
    "mae_vits16": (SMALL_12, MAE),
    "dinov2_vits14": (
        partial(Vit, 384, 6, patch=14, grid=37, layer_scale=True),
        layout(spare=["mask_token"]),
    ),
}


def pictures(count=2, size=(224, 224)):
    blocks = torch.rand(count, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return (nn.functional.interpolate(blocks, size) * 255).byte().permute(0, 2, 3, 1).contiguous()


def normalised(images, statistics=IMAGENET):
    mean, std = map(torch.tensor, statistics)
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2)
