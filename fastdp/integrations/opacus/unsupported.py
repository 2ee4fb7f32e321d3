"""Names of Opacus that can be imported, and that say what to do when they are used."""

from typing import Any, NoReturn

from fastdp.errors import FastDPError

USE_THE_ENGINE = "PrivacyEngine.make_private builds what is needed, for any clipping and any ranks"


def unsupported(name: str, way_out: str) -> Any:
    """A class of that name, for annotations and `isinstance`. Calling it raises."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise FastDPError(f"fastdp has no {name}. {way_out}.")

    return type(name, (), {"__new__": refuse})
