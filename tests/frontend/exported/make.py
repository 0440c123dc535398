"""Write this folder's ONNX files: tiny random networks, once from each of PyTorch's exporters.

Needs torch, transformers and onnxscript. Run it with the names to write, or none for all.
"""

import sys
from pathlib import Path

import onnx
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

WIDTH = 16
ENCODER = {"hidden_size": WIDTH, "num_attention_heads": 2, "intermediate_size": 24}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        extra = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **extra, return_dict=False)[0]


class GatedBlock(nn.Module):
    """RMSNorm, one projection for Q, K and V, causal attention, and a SiLU gate."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24)
        self.down = nn.Linear(24, WIDTH)

    def normalise(self, x):
        if torch.jit.is_tracing():  # the older exporter has no rms_norm
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        return functional.rms_norm(x, [WIDTH], self.gain, 1e-6)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.normalise(x)).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(x.shape)
        normal = self.normalise(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


class PlainAttention(nn.Module):
    """Attention as tutorials write it, with `masked_fill`, and GELU's tanh form."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = torch.einsum("bqd,bkd->bqk", q, k) / WIDTH**0.5
        weights = scores.masked_fill(mask[:, None] == 0, float("-inf")).softmax(-1)
        return functional.gelu(weights @ v, approximate="tanh")


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, activation="gelu", batch_first=True)

    def forward(self, x, mask):
        return self.layer(x, src_key_padding_mask=mask == 0)


class MixedCnn(nn.Module):
    """One block each from MobileNetV3, DenseNet, Inception and ShuffleNet."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.dense = nn.Sequential(nn.BatchNorm2d(8), nn.PReLU(8), nn.Conv2d(8, 4, 3, padding=1))
        self.branches = nn.ModuleList(
            [
                nn.Conv2d(12, 4, (1, 7), padding=(0, 3)),
                nn.Sequential(nn.AvgPool2d(3, 1, 1), nn.Conv2d(12, 4, 1), nn.LeakyReLU()),
            ]
        )
        self.half_branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU6())
        self.head = nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.Dropout(), nn.Flatten())

    def forward(self, x):
        x = self.stem(x)
        x = x * self.excite(x)
        x = torch.cat([x, self.dense(x)], 1)
        left, right = torch.cat([branch(x) for branch in self.branches], 1).chunk(2, 1)
        x = torch.cat([left, self.half_branch(right)], 1)
        batch, channels, height, width = x.shape
        return self.head(
            x.view(batch, 2, channels // 2, height, width).transpose(1, 2).flatten(1, 2)
        )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.ELU())
        self.ups = nn.ModuleList(
            [
                nn.Sequential(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.BatchNorm2d(4)),
                nn.Upsample(scale_factor=2),
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
                nn.Sequential(nn.PixelShuffle(2), nn.InstanceNorm2d(1, affine=True)),
            ]
        )
        self.head = nn.Conv2d(17, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        middle = self.middle(skip)
        return self.head(torch.cat([skip, *(up(middle) for up in self.ups)], 1))


def networks():
    """Each network's maker, with its sample inputs."""
    ids, mask = torch.randint(0, 20, (2, 7)), torch.arange(7) < torch.tensor([[7], [4]])
    text, image, tokens = (ids, mask.long()), (torch.randn(2, 3, 16, 16),), torch.randn(2, 7, WIDTH)
    layers = {**ENCODER, "num_hidden_layers": 1}
    words = {**layers, "vocab_size": 20, "max_position_embeddings": 12, "pad_token_id": 1}

    def wrap(model, config, **options):
        return lambda: FirstOutput(model(config(**options)))

    return {
        "bert": (wrap(hf.BertModel, hf.BertConfig, **words), text),
        "bert_eager": (
            wrap(hf.BertModel, hf.BertConfig, **words, attn_implementation="eager"),
            text,
        ),
        "roberta": (wrap(hf.RobertaModel, hf.RobertaConfig, **words), text),
        "llama": (
            wrap(hf.LlamaModel, hf.LlamaConfig, **words, num_key_value_heads=1, use_cache=False),
            text,
        ),
        "vit": (
            wrap(hf.ViTForImageClassification, hf.ViTConfig, **layers, image_size=16, patch_size=4),
            image,
        ),
        "convnext": (
            wrap(
                hf.ConvNextForImageClassification,
                hf.ConvNextConfig,
                num_stages=2,
                hidden_sizes=[4, 8],
                depths=[1, 1],
            ),
            image,
        ),
        "gated_block": (GatedBlock, (tokens,)),
        "plain_attention": (PlainAttention, (tokens, text[1])),
        "padded_encoder": (PaddedEncoder, (tokens, text[1])),
        "mixed_cnn": (MixedCnn, image),
        "unet": (UNet, image),
    }


def randomised(model):
    """Exporters merge equal weights and drop neutral ones, so give each its own values."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "running_var" in name else -0.7, 0.7)
    return model.eval()


def export(model, inputs, path, dynamo):
    names = ["x", "mask"][: len(inputs)]
    options = {} if dynamo else {"opset_version": 14, "dynamic_axes": {n: [0] for n in names}}
    torch.onnx.export(
        model, inputs, path, input_names=names, dynamo=dynamo, external_data=False, **options
    )
    proto = onnx.load(path)
    for item in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        item.ClearField("metadata_props")  # stack traces, with this machine's paths
    onnx.save(proto, path)


if __name__ == "__main__":
    for name, (make, inputs) in networks().items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            network = randomised(make())
            for exporter in ("script", "dynamo"):
                file = Path(__file__).with_name(f"{name}.{exporter}.onnx")
                export(network, inputs, file, exporter == "dynamo")
