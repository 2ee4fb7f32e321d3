"""Opacus's accountants, as fastdp's."""

from fastdp.integrations.opacus.accountants.accountant import IAccountant
from fastdp.integrations.opacus.accountants.gdp import GaussianAccountant
from fastdp.integrations.opacus.accountants.prv import PRVAccountant
from fastdp.integrations.opacus.accountants.rdp import RDPAccountant


def create_accountant(mechanism: str) -> IAccountant:
    return IAccountant(mechanism)


__all__ = [
    "GaussianAccountant",
    "IAccountant",
    "PRVAccountant",
    "RDPAccountant",
    "create_accountant",
]
