"""Architectures that are measured with random weights: for their speed, never their accuracy."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d


def _block(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, activation: type = nn.SiLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class _Split(nn.Module):
    """Half of the channels go through bottlenecks, and every step's result is concatenated."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _block(inputs, outputs), _block((2 + depth) * half, outputs)
        self.steps = nn.ModuleList(
            nn.Sequential(_block(half, half, 3), _block(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]))
        return self.last(torch.cat(parts, 1))


def _head(inputs: int, outputs: int) -> nn.Module:
    layers = _block(inputs, outputs, 3), _block(outputs, outputs, 3)
    return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 1))


class _Detector(nn.Module):
    """Of YOLOv8n's size: SiLU, splits, upsampling, and a softmax over each box's bins."""

    def __init__(self) -> None:
        super().__init__()
        stem = _block(3, 16, 3, 2), _block(16, 32, 3, 2), _Split(32, 32)
        self.fine = nn.Sequential(*stem, _block(32, 64, 3, 2), _Split(64, 64, 2))
        self.middle = nn.Sequential(_block(64, 128, 3, 2), _Split(128, 128, 2))
        self.coarse = nn.Sequential(_block(128, 256, 3, 2), _Split(256, 256), _block(256, 128))
        self.pooled = _block(512, 256)
        self.up = nn.ModuleList([_Split(384, 128), _Split(192, 64)])
        self.shrink = nn.ModuleList([_block(64, 64, 3, 2), _block(128, 128, 3, 2)])
        self.down = nn.ModuleList([_Split(192, 128), _Split(384, 256)])
        self.boxes, self.scores = (
            nn.ModuleList(_head(channels, n) for channels in (64, 128, 256)) for n in (64, 80)
        )

    def forward(self, x: Tensor) -> Tensor:
        middle = self.middle(fine := self.fine(x))
        pools = [self.coarse(middle)]
        for _ in range(3):
            pools.append(max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pools, 1))
        middle = self.up[0](torch.cat([interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.up[1](torch.cat([interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))
        maps = fine, middle, coarse
        boxes, scores = (
            torch.cat([head(y).flatten(2) for head, y in zip(heads, maps, strict=True)], 2)
            for heads in (self.boxes, self.scores)
        )
        bins = boxes.unflatten(1, (4, 16)).softmax(2)
        return torch.cat([(bins * torch.arange(16.0)[:, None]).sum(2), scores.sigmoid()], 1)


def _twice(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(*(_block(n, outputs, 3, activation=nn.ReLU) for n in (inputs, outputs)))


class _UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_twice, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(_twice(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(x := down(max_pool2d(x, 2) if skips else x))
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


class _Upscaler(nn.Module):
    """Few channels on a large map, a pixel shuffle and a bilinear skip."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 64, 5, padding=2), nn.PReLU(64), nn.Conv2d(64, 32, 3, padding=1),
            nn.PReLU(32), nn.Conv2d(32, 48, 3, padding=1), nn.PixelShuffle(4),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + interpolate(x, scale_factor=4.0, mode="bilinear")


def _mobilenet() -> nn.Module:
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    return transformers.MobileNetV2ForImageClassification(config)


# With the height and width of their input.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, int]]] = {
    "mobilenetv2": (_mobilenet, (224, 224)),
    "detector": (_Detector, (640, 640)),
    "unet": (_UNet, (256, 256)),
    "upscaler": (_Upscaler, (180, 320)),
}


def untrained(name: str, pixels: Tensor) -> nn.Module:
    """One pass in training mode gives batch norm realistic statistics."""
    torch.manual_seed(0)
    model = NETWORKS[name][0]()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(pixels)
    return model
