"""Small modules. In those with a planted fault, a comment marks its line."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def linear(weight):
    weight = torch.tensor(weight, dtype=torch.float32)
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


def under_autocast(module, *args, dtype="float16", **kwargs):
    with torch.autocast("cpu", getattr(torch, dtype)):
        return module(*args, **kwargs)


class Projection(nn.Module):
    def __init__(self, weight=((200, 150), (1, 1))):
        super().__init__()
        self.wo = linear(weight)

    def forward(self, x):
        h = self.wo(x)  # fault
        return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True))


class Rotary(nn.Module):
    def forward(self, positions, frequencies, w):
        angles = positions @ frequencies  # fault
        return angles.cos() @ w


class Masked(nn.Module):
    def forward(self, scores, mask):
        scores = scores @ torch.eye(2)
        return scores.masked_fill(mask, -1e9).softmax(-1)  # fault


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = linear([[1, 0], [1, 0.002], [0, 0]])

    def forward(self, x):
        expert = self.gate(x).argmax(-1)  # fault
        return torch.tensor([1.0, 5, 9])[expert]


class Total(nn.Module):
    def forward(self, x):
        h = x @ x
        total = h * 0
        for _ in range(400):
            total = total + h  # fault
        return total


class Steep(nn.Module):
    """Its values fit float16, and the gradient of `small` does not."""

    def __init__(self):
        super().__init__()
        self.small = linear([[1e-3, 0], [0, 2e-3]])

    def forward(self, x):
        h = self.small(x)  # fault
        return h.reciprocal().sum()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        logits = self.head(self.encoder(self.embed(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten()), logits


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.SiLU(inplace=True),
            nn.ConvTranspose2d(8, 4, 2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )

    def forward(self, x):
        h = self.body(x)
        h[:, 0] *= 2
        return h.square().mean(), h


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        h = self.gru(x)[0]
        for _ in range(3):
            h = checkpoint(self.cell, h, use_reentrant=False).tanh()
        return h.square().mean(), h


ORDINARY = {
    "transformer": lambda: (Transformer(), torch.randint(20, (3, 7))),
    "convolutional": lambda: (Convolutional(), torch.randn(2, 3, 8, 8)),
    "recurrent": lambda: (Recurrent(), torch.randn(5, 3, 8)),
}

# The format, the module and its arguments, and the finding's kind, phase, module and op.
FAULTS = {
    "overflow": lambda: (
        "float16",
        (nn.Sequential(nn.Identity(), Projection()), torch.tensor([[200.0, 200]])),
        ("overflow", "forward", "1.wo", "linear"),
    ),
    "headroom": lambda: (
        "float16",
        (Projection(), torch.tensor([[150.0, 150]])),
        ("headroom", "forward", "wo", "linear"),
    ),
    "rotary": lambda: (
        "bfloat16",
        (Rotary(), torch.ones(1, 1), torch.arange(256.0, 260)[None], torch.eye(4)),
        ("precision", "forward", ".", "matmul"),
    ),
    "mask": lambda: (
        "float16",
        (Masked(), torch.tensor([[1.0, 2], [-20, -20]]), torch.tensor([[0, 1], [1, 1]]).bool()),
        ("overflow", "forward", ".", "masked_fill"),
    ),
    "router": lambda: (
        "bfloat16",
        (Router(), torch.ones(1, 2)),
        ("choice", "forward", "gate", "linear"),
    ),
    "total": lambda: (
        "bfloat16",
        (Total(), torch.ones(1, 1)),
        ("accumulation", "forward", ".", "add"),
    ),
    "steep": lambda: (
        "float16",
        (Steep(), torch.ones(1, 2)),
        ("overflow", "backward", "small", "linear"),
    ),
}
