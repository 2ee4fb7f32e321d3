"""A convolutional GAN whose critic is private."""

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

widening = nn.ConvTranspose2d(5, 8, 4), nn.GroupNorm(2, 8), nn.ReLU(True)
generator = nn.Sequential(*widening, nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh())
narrowing = nn.Conv2d(1, 8, 4, 2, 1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.2)
net = nn.Sequential(*narrowing, nn.Conv2d(8, 1, 4), nn.Sigmoid(), nn.Flatten(0))
engine, entropy = PrivacyEngine(accountant="rdp"), nn.BCELoss()
net, optimizer, batches = engine.make_private(
    module=net,
    optimizer=torch.optim.Adam(net.parameters()),
    data_loader=DataLoader(TensorDataset(torch.rand(96, 1, 8, 8)), batch_size=32),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
drawing = torch.optim.Adam(generator.parameters())
for _ in range(2):
    for (real,) in batches:
        fake, ones = generator(torch.randn(len(real), 5, 1, 1)), torch.ones(len(real))
        (entropy(net(real), ones) + entropy(net(fake.detach()), 1 - ones)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

        net.disable_hooks()
        drawing.zero_grad()
        entropy(net(generator(torch.randn(32, 5, 1, 1))), torch.ones(32)).backward()
        drawing.step()
        net.enable_hooks()
assert all(parameter.grad.any() for parameter in generator.parameters())
epsilon = engine.get_epsilon(1e-5)
