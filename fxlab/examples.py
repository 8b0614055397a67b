"""Small models with random weights, written the way real ones are. Each function returns `(model, args)`,
with the model in eval mode. A size that the model cannot have is an error.

Pass both on to `explore`, as in `fxlab.explore(*fxlab.examples.llama())`.
"""

import math
from collections.abc import Callable
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlab.errors import UsageError

__all__ = ["convnet", "dit", "gpt", "llama"]

_HEADS = 4


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    rotated = torch.stack((-second, first), -1).flatten(-2)
    return (x.float() * cos + rotated.float() * sin).to(x.dtype)


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def angles(x: Tensor, head_width: int) -> Tensor:
    rates = 10000 ** -(torch.arange(0, head_width, 2, device=x.device) / head_width)
    return torch.arange(x.shape[1], device=x.device)[:, None] * rates


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool, bias: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=bias) for _ in range(4))

    def forward(self, x: Tensor, rotate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
        if self.causal:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            scores = scores.masked_fill(future, -math.inf)
        attended = torch.softmax(scores, -1) @ v
        return self.out(attended.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(gelu(self.up(x)))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, like_llama: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = ((RMSNorm if like_llama else nn.LayerNorm)(width) for _ in range(2))
        self.attention = Attention(width, heads, causal=True, bias=not like_llama)
        self.mlp = GatedMLP(width) if like_llama else MLP(width)

    def forward(self, x: Tensor, rotate: Callable[[Tensor], Tensor] | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotate)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, like_llama: bool) -> None:
        super().__init__()
        self.head_width, self.like_llama = width // heads, like_llama
        self.embed = nn.Embedding(256, width)
        self.layers = nn.ModuleList(Layer(width, heads, like_llama) for _ in range(layers))
        self.norm = RMSNorm(width) if like_llama else nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        turn = angles(x, self.head_width).repeat(1, 2)
        cos, sin = turn.cos().to(x.dtype), turn.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, (lambda heads: rotate_halves(heads, cos, sin)) if self.like_llama else None)
        return self.head(self.norm(x))


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.modulation = nn.Linear(width, 4 * width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attention = Attention(width, heads, causal=False, bias=True)
        self.mlp = MLP(width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale1, shift1, scale2, shift2 = self.modulation(F.silu(condition))[:, None].chunk(4, -1)
        turn = angles(x, self.head_width).repeat_interleave(2, -1)
        cos, sin = turn.cos(), turn.sin()
        x = x + self.attention(self.norm(x) * (1 + scale1) + shift1, lambda heads: rotate_pairs(heads, cos, sin))
        return self.mlp(self.norm(x) * (1 + scale2) + shift2) * 0.5 + x


def conv_block(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2))


class ConvNet(nn.Sequential):
    def __init__(self, width: int) -> None:
        blocks = [conv_block(channels, width) for channels in (3, width, width)]
        for block in blocks:  # statistics as after training
            block.get_buffer("1.running_mean").normal_(0, 0.1)
            block.get_buffer("1.running_var").uniform_(0.5, 1.5)
        super().__init__(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


Example = tuple[nn.Module, tuple[Tensor, ...]]


def _on(device: str | None, model: nn.Module, *args: Tensor) -> Example:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return model.eval().to(device), tuple(arg.to(device) for arg in args)


def _require_size(name: str, size: int, least: int = 1, multiple: int = 1) -> None:
    if not isinstance(size, Integral) or size < least or size % multiple:
        wanted = f"a positive multiple of {multiple}" if multiple > 1 else f"a whole number, {least} or more"
        raise UsageError(f"{name} is {size!r}. It must be {wanted}.")


def llama(*, layers: int = 2, length: int = 512, width: int = 128, device: str | None = None) -> Example:
    """A decoder with RMSNorm, rotary embeddings and a gated MLP.

    Args:
        layers: How many layers it has.
        length: How many tokens the input has.
        width: The hidden size, which four heads share. It must be a multiple of 8.
        device: Where the model and its inputs go. By default that is the GPU if there is one.

    Returns:
        The model, in eval mode, and a tuple with one batch of tokens.

    Raises:
        UsageError: If a size is not a whole number that the model can have.

    Example:
        >>> lab = fxlab.explore(*fxlab.examples.llama(layers=1, length=8, width=32))
        >>> lab.trace.rewrite_counts()["silu_mul"]
        1
    """
    _require_size("layers", layers, least=0)
    _require_size("length", length)
    _require_size("width", width, multiple=8)
    return _on(device, Decoder(layers, width, _HEADS, like_llama=True), torch.randint(256, (1, length)))


def gpt(*, layers: int = 2, length: int = 512, width: int = 128, device: str | None = None) -> Example:
    """A decoder with LayerNorm and a written-out GELU. It is called as `llama` is, and its width is a multiple of 4.

    Example:
        >>> lab = fxlab.explore(*fxlab.examples.gpt(layers=1, length=8, width=32))
        >>> lab.trace.rewrite_counts()["gelu"]
        1
    """
    _require_size("layers", layers, least=0)
    _require_size("length", length)
    _require_size("width", width, multiple=4)
    return _on(device, Decoder(layers, width, _HEADS, like_llama=False), torch.randint(256, (1, length)))


def dit(*, length: int = 256, width: int = 128, device: str | None = None) -> Example:
    """One block of a diffusion transformer, with adaptive LayerNorm and interleaved rotary embeddings.

    Args:
        length: How many patches each of the two images has.
        width: The hidden size, which four heads share. It must be a multiple of 8.
        device: Where the model and its inputs go. By default that is the GPU if there is one.

    Example:
        >>> model, args = fxlab.examples.dit(length=8, width=32)
        >>> model(*args).shape
        torch.Size([2, 8, 32])
    """
    _require_size("length", length)
    _require_size("width", width, multiple=8)
    return _on(device, DiTBlock(width, _HEADS), torch.randn(2, length, width), torch.randn(2, width))


def convnet(*, side: int = 64, width: int = 32, device: str | None = None) -> Example:
    """Three blocks of convolution, batch norm and pooling. With `freeze=True` the norms fold into the convolutions.

    Args:
        side: The height and width of the images, 8 or more.
        width: How many channels each block has.
        device: Where the model and its inputs go. By default that is the GPU if there is one.

    Example:
        >>> lab = fxlab.explore(*fxlab.examples.convnet(side=8, width=4), freeze=True)
        >>> lab.trace.rewrite_counts()["conv_bn"]
        3
    """
    _require_size("side", side, least=8)
    _require_size("width", width)
    return _on(device, ConvNet(width), torch.randn(4, 3, side, side))
