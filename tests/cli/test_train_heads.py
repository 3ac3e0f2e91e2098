"""`anpd train-heads`."""

import re

from commands import bench

from anpd.cli.main import main


def test_heads_trained_on_the_models_own_output_and_the_other_drafters_can_be_timed(folder, prompts, tmp_path):
    heads = str(tmp_path / "new" / "heads")
    assert main(["train-heads", folder, "-o", heads, "--tokens", "2000"]) == 0
    drafters = "--heads", heads, "--draft-model", folder, "--layer-skip", "1"
    summary = bench(folder, prompts, tmp_path, *drafters, "--draft-tokens", "7", "--max-new-tokens", "40")
    for name in ("medusa", "medusa+ngrams", "draft", "draft+ngrams", "stock-draft", "skip", "skip+ngrams"):
        assert summary[name]["same"] == 2 and summary[name]["tokens_per_pass"] > 1.1


def test_heads_train_on_files_and_overwrite_only_heads(folder, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("one two three four " * 20, encoding="utf-16")
    (tmp_path / "empty.txt").touch()
    for _ in range(2):
        assert main(["train-heads", folder, str(tmp_path / "text.txt"), "-o", str(tmp_path / "heads")]) == 0
    first, last = re.findall(r"378 tokens; the loss went from ([\d.]+) to ([\d.]+)\.", capsys.readouterr().out)[0]
    assert float(last) < 0.7 * float(first)
    for flags, words in (
        (["-o", folder], "would be overwritten"),
        (["-o", str(tmp_path / "text.txt")], "is a file"),
        ([str(tmp_path / "empty.txt"), "-o", str(tmp_path / "none")], "no text"),
    ):
        assert main(["train-heads", folder, *flags]) == 2
        assert words in capsys.readouterr().err
