"""Bad input to any command."""

import pytest

from anpd.cli.main import main


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["generate", "./nowhere", "hi"], "no model at ./nowhere"),
        (["generate", "word " * 99, "hi"], "Cannot load"),
        (["generate", "{empty}", "hi"], "Cannot load"),
        (["generate", "{model}", " "], "prompt is empty"),
        (["generate", "{model}", "hi", "--prediction", "nowhere.txt"], "Cannot read nowhere.txt"),
        (["generate", "{model}", "hi", "--device", "abacus"], "--device cpu"),
        (["generate", "{model}", "hi", "--max-new-tokens", "9999"], "2048 positions"),
        (["bench", "{model}", "--prompts", "nowhere.jsonl"], "Cannot read nowhere.jsonl"),
        (["bench", "{model}", "--json", "nowhere/out.json"], "Cannot write"),
        (["bench", "{model}", "--prompts", "{prompts}", "--json", "{prompts}"], "would overwrite"),
        (["bench", "{model}", "--memory", "nowhere"], "Cannot read nowhere"),
        (["chat", "{model}", "--memory", "{prompts}"], "not an anpd memory"),
        (["learn", "{model}", "-o", "{prompts}"], "not an anpd memory"),
        (["learn", "{model}", "nowhere", "-o", "{empty}/m"], "no file or folder nowhere"),
        (["learn", "{model}", "{model}/model.safetensors", "-o", "{empty}/m"], "no text to learn from"),
        (["bench", "{model}", "--gguf", "x.gguf"], "go together"),
    ],
)
def test_bad_input_gets_one_message(folder, prompts, tmp_path, capsys, command, words):
    assert main([part.format(model=folder, empty=tmp_path, prompts=prompts) for part in command]) == 2
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("anpd: ")]
    assert words in message


@pytest.mark.parametrize(
    "flag", [["--draft-tokens", "-1"], ["--temperature", "nan"], ["--max-new-tokens", "0"], ["--threads", "0"]]
)
def test_a_wrong_flag(capsys, flag):
    with pytest.raises(SystemExit):
        main(["generate", "model", "hi", *flag])
    assert f"not '{flag[1]}'" in capsys.readouterr().err
