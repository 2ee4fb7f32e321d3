"""Trains a GAN with a private critic, on points that lie on a ring.

Only the critic sees the data, so the generator has the critic's ε.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastdp

LATENT, RADIUS = 4, 2.0


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs)
    )


def critic_losses(critic: nn.Module, real: Tensor, fake: Tensor, penalty: float) -> Tensor:
    """One for each real record, with a fake of its own."""
    losses = (F.softplus(-critic(real)) + F.softplus(critic(fake))).squeeze(1)
    if not penalty:
        return losses
    slopes = torch.func.grad(lambda points: critic(points).sum())(real)
    return losses + penalty * slopes.square().sum(1)


def distance_from_ring(generator: nn.Module) -> float:
    with torch.no_grad():
        return (generator(torch.randn(2000, LATENT)).norm(dim=1) - RADIUS).abs().mean().item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--penalty", type=float, default=0.0, help="of the critic's gradient")
    args = parser.parse_args(argv)

    ring = RADIUS * F.normalize(torch.randn(20_000, 2)) + 0.05 * torch.randn(20_000, 2)
    critic, generator, engine = network(2, 1), network(LATENT, 2), fastdp.PrivacyEngine()
    critic, critic_optimizer, loader = engine.make_private_with_epsilon(
        module=critic,
        optimizer=torch.optim.Adam(critic.parameters(), lr=1e-2, betas=(0.5, 0.99)),
        data_loader=DataLoader(TensorDataset(ring), batch_size=256),
        target_epsilon=3.0,
        target_delta=1e-5,
        epochs=args.epochs,
        max_grad_norm=1.0,
    )
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.99))
    before = distance_from_ring(generator)
    for _ in range(args.epochs):
        for (real,) in loader:
            with torch.no_grad():
                fake = generator(torch.randn(len(real), LATENT))
            critic_optimizer.clipper.backward(critic_losses(critic, real, fake, args.penalty))
            critic_optimizer.step()
            critic_optimizer.zero_grad()

            # New fakes, in a fixed number: the batch's size is not public.
            critic.disable_hooks()
            F.softplus(-critic(generator(torch.randn(256, LATENT)))).mean().backward()
            critic.enable_hooks()
            generator_optimizer.step()
            generator_optimizer.zero_grad()

    print(f"distance from the ring: {before:.2f} before, {distance_from_ring(generator):.2f} after")
    print(engine.privacy_statement(delta=1e-5))


if __name__ == "__main__":
    main()
