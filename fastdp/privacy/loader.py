"""Data loaders whose batches can be accounted."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, default_collate

from fastdp._distributed.collectives import check_group
from fastdp.privacy.collate import CollateWithEmpty, check_keeps_order
from fastdp.privacy.records import count_records
from fastdp.privacy.sampling import (
    DisjointSampler,
    NotingSampler,
    PoissonSampler,
    plain_batches,
)
from fastdp.privacy.splitting import SplittingSampler
from fastdp.privacy.units import PrivacyUnit, Units

_SETTINGS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "pin_memory_device"),
    "in_order",
)


def settings_of(loader: DataLoader) -> dict[str, Any]:
    """The arguments that another `DataLoader` needs in order to load as this one does."""
    return {name: getattr(loader, name) for name in _SETTINGS}


def source_of(loader: DataLoader) -> NotingSampler | None:
    """The sampler that notes the loader's batches, if it has one."""
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a DataLoader, not {type(loader).__name__}")
    sampler = loader.batch_sampler
    if isinstance(sampler, SplittingSampler):
        return sampler.source
    return sampler if isinstance(sampler, NotingSampler) else None


class NotingLoader(DataLoader):
    """A `DataLoader` that notes when each batch reaches the loop, which no sampler can see."""

    def __init__(
        self, dataset: Dataset, batch_sampler: NotingSampler | SplittingSampler, **settings: Any
    ) -> None:
        if not settings.get("in_order", True):
            raise ValueError("in_order must be True: steps are matched with batches by their order")
        collate = settings.pop("collate_fn", None) or default_collate
        if not isinstance(collate, CollateWithEmpty):
            collate = CollateWithEmpty(collate, dataset)
        super().__init__(dataset, batch_sampler=batch_sampler, collate_fn=collate, **settings)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        source, epoch = source_of(self), None
        assert source is not None
        if source.units is not None and source.on_delivery is None:
            warnings.warn(
                "No optimizer accounts this loader, so its records would be clipped one by one and "
                "not by privacy_unit. To train on it, call optimizer.account(loader, accountant).",
                stacklevel=2,
            )
        for delivered, batch in enumerate(super().__iter__(), 1):
            epoch = source.epoch = epoch or source.epoch
            assert epoch is not None
            epoch.delivered = delivered
            if source.on_delivery is not None:
                source.on_delivery()
            yield batch


class PoissonLoader(NotingLoader):
    """A `DataLoader` of Poisson batches, which vary in size and may be empty.

    Each record is in each batch independently, by the operating system's randomness. That is the
    sampling that an `Accountant` assumes.

    Under `torch.distributed`, give every rank the whole dataset: each draws from its own share of
    the records, and a batch is what all of them drew.

    Args:
        dataset: Each of its items is one record, which by default is the unit of privacy.
        sample_rate: The probability that a unit is in a batch.
        steps: The batches in an epoch, by default `1 / sample_rate`.
        collate_fn: Any collate function. It is never given an empty list.
        pad_empty: An empty batch comes as one row of weight zero, for models that need a row.
        distributed: False draws from all records even if there are several ranks, for a process
            that trains on its own.
        process_group: The ranks that share the records, if not all of them.
        privacy_unit: Makes the records with one id a unit, such as a user: the name of their
            column, or the id of each record. A batch holds the records of the units that were
            drawn, and an optimizer that accounts the loader clips each unit's together.
        max_records_per_unit: A unit with more gives each draw a random choice of that many.
        sampling_period: For correlated noise, which is experimental. Each unit is put into one of
            that many groups at random, and the draws take from one group after another.
        max_batch_size: A larger draw is cut to a random choice of that many units. ε then treats
            the dataset's size as public, and is for replacing a unit by one with no gradient.
        **settings: `DataLoader`'s, such as `num_workers`. A `generator` only seeds the workers.

    Raises:
        FastDPError: If the dataset's records cannot be picked by index, or a `Subset` or a
            `ConcatDataset` holds one twice. With units, if `collate_fn` reorders them.
        ValueError: If the dataset is empty, a record has no id, or `sample_rate` is not above 0 and
            at most 1.

    Example:
        >>> loader = fastdp.PoissonLoader(torch.randn(100, 4), sample_rate=0.1)
        >>> len(loader)
        10
        >>> {batch.shape[1:] for batch in loader}  # The first axis varies.
        {torch.Size([4])}
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        sample_rate: float,
        steps: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pad_empty: bool = False,
        distributed: bool = True,
        process_group: Any = None,
        privacy_unit: PrivacyUnit | Units | None = None,
        max_records_per_unit: int | None = None,
        sampling_period: int | None = None,
        max_batch_size: int | None = None,
        **settings: Any,
    ) -> None:
        records, units = count_records(dataset), privacy_unit
        if not isinstance(units, Units):
            units = Units.of(dataset, units, max_records_per_unit)
        if units is not None and collate_fn not in (None, default_collate):
            check_keeps_order(collate_fn, dataset)  # type: ignore[arg-type]
        sampler = PoissonSampler(records if units is None else len(units), sample_rate, steps)
        sampler.pad_empty, sampler.units = pad_empty, units
        sampler.restrict(sampling_period, max_batch_size)
        sampler.distributed, sampler.process_group = distributed, check_group(process_group)
        super().__init__(dataset, sampler, collate_fn=collate_fn, **settings)
        self._sampler = sampler

    @property
    def sample_rate(self) -> float:
        return self._sampler.sample_rate

    @classmethod
    def from_data_loader(
        cls,
        data_loader: DataLoader,
        *,
        sample_rate: float | None = None,
        pad_empty: bool = False,
        distributed: bool = True,
        process_group: Any = None,
        privacy_unit: PrivacyUnit | None = None,
        max_records_per_unit: int | None = None,
        sampling_period: int | None = None,
        max_batch_size: int | None = None,
    ) -> "PoissonLoader":
        """Keeps the loader's settings. The rate is `1 / len(data_loader)` unless it is given.

        With a `privacy_unit`, the loader's `batch_size` counts units, and the rate follows that.
        """
        batches = checked_batches(data_loader)
        units = Units.of(data_loader.dataset, privacy_unit, max_records_per_unit)
        steps = len(batches) if units is None else math.ceil(len(units) / batches.batch_size)
        loader = cls(
            data_loader.dataset,
            sample_rate=1 / steps if sample_rate is None else sample_rate,
            pad_empty=pad_empty,
            distributed=distributed,
            process_group=process_group,
            privacy_unit=units,
            sampling_period=sampling_period,
            max_batch_size=max_batch_size,
            **settings_of(data_loader),
        )
        assert isinstance(loader.batch_sampler, PoissonSampler)
        loader.batch_sampler.nominal_batch_size = batches.batch_size
        return loader


def checked_batches(loader: DataLoader) -> Any:
    """Returns the loader's batch sampler, if that takes each record once in an epoch."""
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a DataLoader, not {type(loader).__name__}")
    batches = plain_batches(loader.batch_sampler, count_records(loader.dataset))
    if not len(batches):
        raise ValueError("The loader has no batches: lower batch_size, or turn drop_last off")
    return batches


def disjoint_loader(loader: DataLoader, process_group: Any = None) -> NotingLoader:
    """The same batches as `loader`, to be accounted without amplification."""
    sampler = DisjointSampler(checked_batches(loader), count_records(loader.dataset))
    sampler.process_group = check_group(process_group)
    return NotingLoader(loader.dataset, sampler, **settings_of(loader))
