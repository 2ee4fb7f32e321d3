"""A logical batch of any size, as physical batches of bounded size."""

from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fastdp.errors import FastDPError
from fastdp.privacy.arguments import count
from fastdp.privacy.loader import NotingLoader, settings_of, source_of
from fastdp.privacy.optimizer import unwrap
from fastdp.privacy.splitting import SplittingSampler


def wrap_data_loader(
    *, data_loader: DataLoader, max_batch_size: int, optimizer: Optimizer, pad: bool = False
) -> DataLoader:
    """What `BatchMemoryManager` gives, without the `with`."""
    limit, source = count("max_physical_batch_size", max_batch_size), source_of(data_loader)
    ledger = unwrap(optimizer).__fastdp_step__.ledger
    if ledger is None or source is not ledger.source:
        raise FastDPError(
            "BatchMemoryManager needs the optimizer and the loader that make_private returned "
            "together, or that optimizer.account(data_loader, accountant) has joined."
        )
    sampler = SplittingSampler(ledger.source, limit, pad)
    return NotingLoader(data_loader.dataset, sampler, **settings_of(data_loader))


class BatchMemoryManager:
    """Gives a loader of physical batches for an unchanged training loop.

    `optimizer.step()` adds noise and updates only after a logical batch's last physical batch. The
    result, the noise and ε are those of the single large batch.

    Args:
        data_loader: The private loader.
        max_physical_batch_size: The most rows in a physical batch.
        optimizer: The private optimizer.
        pad: Fills every physical batch to exactly that size with rows of weight zero, so that
            compiled shapes stay the same.

    Raises:
        FastDPError: If the optimizer does not account this loader's batches.

    Example:
        >>> model, engine = nn.Linear(4, 1), fastdp.PrivacyEngine()
        >>> model, optimizer, loader = engine.make_private(
        ...     module=model,
        ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        ...     data_loader=torch.utils.data.DataLoader(torch.randn(100, 4), batch_size=25),
        ...     noise_multiplier=1.0,
        ...     max_grad_norm=1.0,
        ... )
        >>> with fastdp.BatchMemoryManager(
        ...     data_loader=loader, max_physical_batch_size=8, optimizer=optimizer
        ... ) as batches:
        ...     for x in batches:
        ...         optimizer.zero_grad()
        ...         model(x).square().mean().backward()
        ...         optimizer.step()
        >>> len(engine.accountant)  # One step for each logical batch.
        4
    """

    def __init__(
        self,
        *,
        data_loader: DataLoader,
        max_physical_batch_size: int,
        optimizer: Optimizer,
        pad: bool = False,
    ) -> None:
        self._loader = wrap_data_loader(
            data_loader=data_loader,
            max_batch_size=max_physical_batch_size,
            optimizer=optimizer,
            pad=pad,
        )
        self._ledger = unwrap(optimizer).__fastdp_step__.ledger

    def __enter__(self) -> DataLoader:
        return self._loader

    def __exit__(self, *exception: Any) -> None:
        assert self._ledger is not None
        self._ledger.abandon_draw()
