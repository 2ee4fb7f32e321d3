from fastdp.privacy.accountant import Accountant as IAccountant

__all__ = ["IAccountant"]
