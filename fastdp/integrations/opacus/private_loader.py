"""The loader that `make_private` returns, and the divisor that goes with it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from fastdp.ops.checks import positive
from fastdp.privacy.loader import (
    NotingLoader,
    PoissonLoader,
    disjoint_loader,
    settings_of,
    source_of,
)
from fastdp.privacy.records import count_records
from fastdp.privacy.sampling import PoissonSampler
from fastdp.privacy.units import PrivacyUnit, check_cap


@contextlib.contextmanager
def restored_on_error(loader: DataLoader) -> Iterator[None]:
    """Takes back the settings that a refused call has given to the loader's sampler."""
    source = source_of(loader)
    settings = {} if source is None else vars(source)
    before = dict(settings)
    try:
        yield
    except BaseException:
        settings.clear()
        settings.update(before)
        raise


def private_loader(
    loader: DataLoader,
    poisson: bool,
    *,
    sample_rate: float | None,
    privacy_unit: PrivacyUnit | None,
    max_records_per_unit: int | None,
    sampling_period: int | None,
    max_batch_size: int | None,
    pad_empty: bool = False,
    process_group: Any = None,
) -> DataLoader:
    """A loader whose batches can be accounted. One that is such already is returned as it is."""
    source = source_of(loader)
    if source is None and poisson:
        return PoissonLoader.from_data_loader(
            loader,
            sample_rate=sample_rate,
            pad_empty=pad_empty,
            process_group=process_group,
            privacy_unit=privacy_unit,
            max_records_per_unit=max_records_per_unit,
            sampling_period=sampling_period,
            max_batch_size=max_batch_size,
        )
    if (sampling_period, max_batch_size) != (None, None) and not isinstance(source, PoissonSampler):
        raise ValueError("sampling_period and max_batch_size need poisson_sampling=True")
    check_cap(privacy_unit, max_records_per_unit)
    if privacy_unit is not None and source is None:
        raise ValueError("privacy_unit needs poisson_sampling=True, which draws whole units")
    if privacy_unit is not None:
        raise ValueError(
            "The loader draws its batches already. Pass the original DataLoader, or give "
            "privacy_unit to PoissonLoader and not to make_private."
        )
    if sample_rate not in (None, source and source.sample_rate):
        raise ValueError(f"sample_rate={sample_rate} is not the rate at which the loader draws")
    if source is None:
        return disjoint_loader(loader, process_group)
    if poisson and source.sample_rate is None:
        raise ValueError("The loader was made with poisson_sampling=False: pass the original one")
    if isinstance(source, PoissonSampler):
        source.restrict(sampling_period, max_batch_size)
    source.pad_empty |= pad_empty
    if isinstance(loader, NotingLoader) or not isinstance(loader.batch_sampler, PoissonSampler):
        return loader
    # The user has built the loader around a sampler.
    if source.units is None and source.num_samples != (records := count_records(loader.dataset)):
        raise ValueError(
            f"The sampler draws from {source.num_samples} records, but the dataset has {records}"
        )
    return NotingLoader(loader.dataset, source, **settings_of(loader))


def divisor_of(loader: DataLoader, loss_reduction: str, given: float | None) -> float:
    if loss_reduction == "sum":
        if given is not None:
            raise ValueError("expected_batch_size has no use with loss_reduction='sum'")
        return 1.0
    if given is None:
        given = getattr(source_of(loader), "nominal_batch_size", None)
    if given is None:
        raise ValueError(
            "Give expected_batch_size, a public constant: this loader has no batch_size, and one "
            "worked out from the dataset's size would reveal that size."
        )
    return positive("expected_batch_size", given)
