from fastdp.privacy.accountant import Accountant


class RDPAccountant(Accountant):
    # Opacus's orders, for scripts that pass them on.
    DEFAULT_ALPHAS = (*(tenths / 10 for tenths in range(11, 110)), *range(12, 64))

    def __init__(self) -> None:
        super().__init__("rdp")
