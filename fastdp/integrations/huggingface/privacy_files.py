"""What a trainer writes beside the weights: `privacy.json`, and a section of the model card."""

import json
import re
from pathlib import Path

from fastdp.errors import FastDPError
from fastdp.integrations.private_run import PrivateRun
from fastdp.privacy.atomic_file import replacing
from fastdp.privacy.statement import PrivacyStatement

PRIVACY_FILE, MODEL_CARD = "privacy.json", "README.md"
_START, _END = "<!-- fastdp: start of the statement -->", "<!-- fastdp: end of the statement -->"
_SECTION = re.compile(f"^{_START}$.*?^{_END}$", re.MULTILINE | re.DOTALL)


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def save(folder: Path, run: PrivateRun, statement: PrivacyStatement) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    state = {"epsilon": run.epsilon, "delta": run.delta, "statement": statement.to_dict()}
    _write(folder / PRIVACY_FILE, json.dumps(state | run.state_dict(), indent=2) + "\n")


def load(folder: Path, run: PrivateRun) -> None:
    """Adds a checkpoint's spent budget to `run`."""
    path = folder / PRIVACY_FILE
    if folder.is_dir() and not path.is_file():
        raise FastDPError(
            f"{path} is missing, so the checkpoint's ε is unknown. To start from weights that "
            "are public, load them with from_pretrained instead."
        )
    try:
        run.load_state_dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot resume from {path}: {error}") from error


def update_card(folder: Path, statement: PrivacyStatement) -> None:
    """Puts the statement into the folder's model card, if it has one, in place of an older one."""
    path = folder / MODEL_CARD
    if not path.is_file():
        return
    # Bytes that are not UTF-8 are the user's, and stay as they are.
    card = path.read_text(encoding="utf-8", errors="surrogateescape")
    # No line of the statement starts with a user's text, so none can end the block or the section.
    section = f"{_START}\n## Differential privacy\n\n```text\n{statement}\n```\n{_END}"
    card, found = _SECTION.subn(lambda _: section, card)
    _write(path, card if found else f"{card.rstrip()}\n\n{section}\n")
