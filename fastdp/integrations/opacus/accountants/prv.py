from fastdp.privacy.accountant import Accountant


class PRVAccountant(Accountant):
    def __init__(self) -> None:
        super().__init__("prv")
