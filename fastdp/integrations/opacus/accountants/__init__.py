"""Opacus's accountants, as fastdp's."""

from fastdp.privacy.accountant import Accountant

IAccountant = Accountant


class RDPAccountant(Accountant):
    def __init__(self) -> None:
        super().__init__("rdp")


class PRVAccountant(Accountant):
    def __init__(self) -> None:
        super().__init__("prv")


def create_accountant(mechanism: str) -> Accountant:
    return Accountant(mechanism)
