"""Small real architectures, trained on scikit-learn's digits with each cause of stale statistics and with none."""

import copy
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

CAUSES = ("sound", "lag", "never-moved", "other-data", "weights-changed", "small-batches", "dropout")
ARCHITECTURES = ("resnet", "mobilenetv3")
_TRAINING = 1200


@cache
def digits():
    """All 1,797 pictures at 24x24, in a fixed random order, and their labels."""
    from sklearn.datasets import load_digits

    found = load_digits()
    order = torch.randperm(len(found.target), generator=torch.Generator().manual_seed(0))
    x = F.interpolate(torch.tensor(found.images, dtype=torch.float32)[:, None] / 16, 24, mode="bilinear")
    return (x[order] - 0.3) / 0.35, torch.tensor(found.target)[order]


def held_out(cause="sound", seed=0):
    """The samples that no net was trained on. Other data is fainter, and brighter or darker."""
    x, y = (each[_TRAINING:] for each in digits())
    return (x * (0.25 + 0.05 * seed) + (-1) ** seed if cause == "other-data" else x), y


def untrained(architecture):
    import timm

    if architecture == "resnet":
        options = {"channels": (12, 16, 24, 32), "stem_type": "deep", "stem_width": 8, "zero_init_last": False}
        net = timm.create_model("resnet18", num_classes=10, in_chans=1, **options)
        net.conv1[0].stride, net.maxpool = (1, 1), nn.Identity()
    else:
        net = timm.create_model("mobilenetv3_small_050", num_classes=10, in_chans=1)
        net.conv_head, net.classifier = nn.Conv2d(net.conv_head.in_channels, 64, 1), nn.Linear(64, 10)
        net.conv_stem.stride = net.blocks[0][0].conv_dw.stride = (1, 1)
    return net.eval()


def norms(net):
    return [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]


def _epochs(net, count, momentum, batch=64, rate=1e-2, decay=0.01, anneals=True):
    x, y = (each[:_TRAINING] for each in digits())
    for norm in norms(net):
        norm.momentum = momentum
    optimizer = torch.optim.AdamW(net.parameters(), rate, weight_decay=decay, fused=True)
    steps = count * (_TRAINING // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps) if anneals else None
    for _ in range(count):
        net.train()
        for rows in torch.randperm(_TRAINING).split(batch)[: _TRAINING // batch]:
            optimizer.zero_grad()
            F.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
            if schedule:
                schedule.step()
        yield net.eval()


def trained(architecture, cause, seed):
    torch.manual_seed(seed)
    net = untrained(architecture)
    if cause == "small-batches":
        return list(_epochs(net, 4, 0.01, batch=1, rate=2e-3))[-1]
    dropping = norms(net)[len(norms(net)) // 3 :] if cause == "dropout" else ()
    hooks = [norm.register_forward_pre_hook(lambda norm, x: F.dropout(x[0], 0.25, norm.training)) for norm in dropping]
    list(_epochs(net, 14, {"lag": 0.002 * (1 + seed), "never-moved": 0.0}.get(cause, 0.1)))
    for hook in hooks:
        hook.remove()
    if cause != "weights-changed":
        return net
    # Odd seeds average the weights of further epochs, and even ones train on with the statistics frozen.
    later = [copy.deepcopy(each) for each in _epochs(net, 6, 0.1 * (seed % 2), rate=2e-2, anneals=False)]
    for own, *others in zip(net.parameters(), *(each.parameters() for each in later), strict=True) if seed % 2 else ():
        own.data = torch.stack(others).mean(0).detach()
    return net
