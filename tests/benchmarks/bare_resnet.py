"""ResNet-50 in float64 with nothing but torch, so that a baseline pays for no other import or file."""

from torch import nn


def unit(inputs, outputs, size, stride=1):
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *unit(inputs, width, 1), nn.ReLU(), *unit(width, width, 3, stride), nn.ReLU(), *unit(width, 4 * width, 1)
        )
        self.skip = nn.Identity() if inputs == 4 * width else nn.Sequential(*unit(inputs, 4 * width, 1, stride))

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def resnet50():
    parts, channels = [*unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(blocks):
            parts.append(Bottleneck(channels, width, 2 if width > 64 and not index else 1))
            channels = 4 * width
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)).double().eval()


def forward_and_backward(net, x):
    net(x).sum().backward()
