"""A small CNN on grey images, with a plain loop."""

import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

images = TensorDataset(torch.rand(96, 1, 14, 14), torch.randint(10, (96,)))
net = nn.Sequential(
    nn.Conv2d(1, 4, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(100, 10)
)
engine = PrivacyEngine(accountant="rdp", secure_mode=False)
net, optimizer, batches = engine.make_private(
    module=net,
    optimizer=torch.optim.SGD(net.parameters(), lr=0.1),
    data_loader=DataLoader(images, batch_size=32),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for _ in range(2):
    net.train()
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
epsilon = engine.accountant.get_epsilon(delta=1e-5)
