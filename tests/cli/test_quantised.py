"""The commands, on a GGUF file and with `--bits`."""

import io

import gguf_files
import pytest
from commands import tokens_in

import anpd
from anpd.cli.main import main
from anpd.cli.terminal import harmless

FILE = str(gguf_files.path("llama"))


def answer_of(source, bits=None):
    model, tokenizer = anpd.load_model(source, bits), anpd.load_tokenizer(source)
    chat = [{"role": "user", "content": "the cat"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=20, assistant=anpd.NGramAssistant(draft_tokens=0))
    return harmless(tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)) + "\n"


def test_generate_and_chat_give_the_models_own_answer(folder, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)  # The default device is the CPU even so.
    for source, wanted in (
        ([FILE], answer_of(FILE)),
        ([str(gguf_files.FOLDER), "--gguf-file", "llama.gguf"], answer_of(FILE)),
        ([folder, "--bits", "4"], answer_of(folder, 4)),
    ):
        monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n"))
        for command in (["generate", *source, "the cat"], ["chat", *source]):
            assert main([*command, "--max-new-tokens", "20"]) == 0
            printed = capsys.readouterr()
            assert printed.out == wanted and "tree mode" in printed.err and "slowed" not in printed.err


def test_the_other_commands_take_a_file(tmp_path, capsys):
    (text := tmp_path / "text").write_text("the cat's hat is in the rain " * 200)
    assert main(["learn", FILE, str(text), "-o", str(tmp_path / "memory")]) == 0
    assert tokens_in(tmp_path / "memory") > 1000
    assert main(["train-heads", FILE, str(text), "-o", str(tmp_path / "heads"), "--tokens", "1500"]) == 0
    longer = gguf_files.rewritten("qwen3", tmp_path, {"qwen3.context_length": 4096})
    assert main(["demo", str(longer), "--max-new-tokens", "8"]) == 0


@pytest.mark.parametrize(("arguments", "words"), [
    ([FILE, "--device", "cuda"], "only on the CPU"), ([FILE, "--bits", "4"], "quantised already"),
    ([str(gguf_files.FOLDER)], "--gguf-file: every-type.gguf"), (["missing.gguf"], "There is no file"),
    ([__file__], "is not a GGUF file"),
])  # fmt: skip
def test_a_wrong_source_is_one_message(arguments, words, capsys):
    assert main(["generate", *arguments, "the cat"]) == 2
    assert words in capsys.readouterr().err
