"""A repaired BatchNorm network with a bound for each parameter, in physical batches."""

import torch
from opacus import PrivacyEngine
from opacus.grad_sample.functorch import make_functional  # noqa: F401
from opacus.utils.batch_memory_manager import BatchMemoryManager
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

images = TensorDataset(torch.rand(96, 3, 8, 8), torch.randint(10, (96,)))
features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
net = ModuleValidator.fix(nn.Sequential(*features, nn.Linear(8, 10)))
engine, criterion = PrivacyEngine(accountant="rdp"), nn.CrossEntropyLoss()
net, optimizer, batches = engine.make_private(
    module=net,
    optimizer=torch.optim.RMSprop(net.parameters()),
    data_loader=DataLoader(images, batch_size=32),
    noise_multiplier=1.0,
    max_grad_norm=[0.4 for _ in net.parameters()],
    clipping="per_layer",
)
for epoch in (1, 2):
    optimizer.param_groups[0]["lr"] = 0.01 / epoch
    with BatchMemoryManager(
        data_loader=batches, max_physical_batch_size=10, optimizer=optimizer
    ) as parts:
        for x, y in parts:
            criterion(net(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.tar")
epsilon = engine.get_epsilon(1e-5)
