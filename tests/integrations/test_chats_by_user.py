import codecs
import json
import runpy
from pathlib import Path

import pytest

from fastdp.integrations.huggingface import DPTrainer
from tests.integrations.test_trl import FORMS, llama, tokenizer
from tests.integrations.trainers import USERS, token_lists

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/chats_by_user.py")
TURNS = [{"role": "user", "content": "Zoë\u2028paid"}]
LINES = [json.dumps({"user": user, "messages": TURNS}, ensure_ascii=False) for user in (7, "7 ")]


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8 + b"\n"])
@pytest.mark.parametrize("between", ["\n", "\r\n \r\n"])
def test_the_same_chats_however_the_file_was_saved(start, between, tmp_path):
    (tmp_path / "chats").write_bytes(start + between.join(LINES).encode())
    assert EXAMPLE["read_chats"](tmp_path / "chats") == [{"user": "7", "messages": TURNS}] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": []}', 'Line 2 .* "user" must be'),
        (b'{"user": 1, "messages": [{"role": "user"}]}', 'Line 2 .* "messages" must be'),
        (b"[1]", "Line 2 .* not a JSON object"),
        (b'{"user": 1,', "Line 2 .* Expecting"),
        (b"\xe9", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    (tmp_path / "chats").write_bytes(LINES[0].encode() + b"\n" + line)
    with pytest.raises(SystemExit, match=message):
        EXAMPLE["main"]([str(tmp_path / "chats")])


@pytest.mark.slow
def test_it_resumes_after_an_interruption_and_writes_the_statement(tmp_path, monkeypatch, capsys):
    chats = (
        FORMS["chats"](ids) | {"user": user} for ids, user in zip(token_lists(), USERS, strict=True)
    )
    (tmp_path / "chats").write_text("\n".join(map(json.dumps, chats)))
    for part in (tokenizer(), llama()):
        part.save_pretrained(tmp_path / "base")
    options = {"model": tmp_path / "base", "output": tmp_path / "out", "max-length": 16}
    options |= {"steps": 5, "save-steps": 2, "users-per-step": 2}
    command = [str(tmp_path / "chats"), *(f"--{name}={value}" for name, value in options.items())]
    draw, steps = DPTrainer.get_batch_samples, []

    def interrupted_once(trainer, *args):
        steps.append(trainer.state.global_step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return draw(trainer, *args)

    monkeypatch.setattr(DPTrainer, "get_batch_samples", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        EXAMPLE["main"](command)
    EXAMPLE["main"](command)
    assert steps == [0, 1, 2, 3, 2, 3, 4]
    saved = json.loads((tmp_path / "out/privacy.json").read_text())["statement"]
    assert saved["steps"] == 5 and 7.9 < saved["epsilon"] <= 8
    for text in (capsys.readouterr().out, (tmp_path / "out/README.md").read_text("utf-8")):
        assert "all records with one value of 'user'" in text
