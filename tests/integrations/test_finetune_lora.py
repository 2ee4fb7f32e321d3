import codecs
import importlib.util
import json
import re
import unicodedata
from pathlib import Path

import pytest
import transformers as hf

_SPEC = importlib.util.spec_from_file_location(
    "finetune_lora", Path(__file__).parents[2] / "examples" / "finetune_lora.py"
)
finetune_lora = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(finetune_lora)

RECORDS = ["Zoë paid €5, twice.", "a\x0cb\u2028c", "the  last"]
TEXT = "\n".join(RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        (TEXT + "\n").replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        f"\n{TEXT}\n".replace("\n", " \n\n\t\r\n").encode(),
        TEXT.replace("\n", "\n\ufeff").encode() + b"\n\x1a",
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["plain", "bom", "crlf", "cr", "blank", "joined", "nfd"],
)
def test_the_same_records_however_the_file_was_saved(content, tmp_path):
    (tmp_path / "text").write_bytes(content)
    assert finetune_lora.read_records(tmp_path / "text") == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\r\ncafé".encode("cp1252"), "Line 2 of .* --encoding"),
        (codecs.BOM_UTF8 + b"a\nb\n\xe9", "Line 3 of .* --encoding"),
        (TEXT.encode("utf-16"), "Line 1 of .* --encoding"),
        ("one".encode("utf-16-le"), "NUL .* --encoding"),
        (b"\n\n", "0 records are too few"),
        (None, "No such file"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune_lora.main([str(tmp_path / "text")])


@pytest.mark.parametrize(
    ("content", "encoding", "records"),
    [
        ("café".encode("cp1252"), "cp1252", ["café"]),
        (TEXT.encode("utf-16"), "utf-16", RECORDS),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "utf-16", RECORDS),
        (TEXT.encode("utf-32"), "utf-32", RECORDS),
    ],
    ids=["cp1252", "utf-16", "utf-16-be", "utf-32"],
)
def test_another_encoding_can_be_named(content, encoding, records, tmp_path, capsys):
    (tmp_path / "text").write_bytes(content)
    finetune_lora.main([str(tmp_path / "text"), "--encoding", encoding, "--show-records"])
    assert capsys.readouterr().out.splitlines() == list(map(ascii, records))


@pytest.mark.slow
def test_the_held_out_loss_falls(tmp_path, capsys):
    """A small model with distilgpt2's architecture, on lines that follow one pattern."""
    lines = [f"order {i} was sent" for i in range(400)]
    (tmp_path / "text").write_text("\n".join(lines))
    tokenizer = hf.GPT2Tokenizer().train_new_from_iterator(lines, 280)
    shape = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(tokenizer), **shape))
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "base")
    options = {"model": tmp_path / "base", "output": tmp_path / "out", "epsilon": 2, "epochs": 2}
    options |= {"learning-rate": 0.03, "batch-size": 128, "physical-batch-size": 128}
    finetune_lora.main([str(tmp_path / "text"), *(f"--{k}={v}" for k, v in options.items())])
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before) - 0.2
    assert 1.98 < json.loads((tmp_path / "out" / "privacy.json").read_text())["epsilon"] <= 2
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
