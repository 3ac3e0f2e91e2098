"""The prompts of a benchmark."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anpd.cli.files import json_records, read_text
from anpd.errors import UserError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_EXAMPLE = '{"category": "chat", "prompt": "..."}'


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    text: str


def read_prompts(path: Path, per_category: int | None = None) -> list[Prompt]:
    """Read the first `per_category` prompts of each category, or all of them.

    The file is JSON Lines or a JSON list, of strings or of objects with "prompt". Otherwise it is plain text with one
    prompt on each line.
    """
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Save one prompt a line as .txt, or JSON Lines like {_EXAMPLE}.")
    records: list[tuple[str, Any]] = []
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _begins_with_json(path, text):
        for line, value in json_records(path, text):
            listed = isinstance(value, list)
            records += [(f"item {i}", item) for i, item in enumerate(value, 1)] if listed else [(f"line {line}", value)]
    else:
        records = [(f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not records:
        raise UserError(f"{path} holds no prompts. Write one on each line, like {_EXAMPLE}.")

    prompts, seen = [], Counter[str]()
    for place, record in records:
        fields = (
            {key.strip().lower(): v for key, v in record.items()} if isinstance(record, dict) else {"prompt": record}
        )
        prompt = fields.get("prompt")
        if not isinstance(prompt, str) or not prompt.strip():
            raise UserError(f'{path}, {place}, has no text under "prompt". Write it like {_EXAMPLE}.')
        category = str(fields.get("category") or "").strip() or "prompts"
        seen[category] += 1
        if per_category is None or seen[category] <= per_category:
            prompts.append(Prompt(str(fields.get("id", place)), category, prompt))
    return prompts


def _begins_with_json(path: Path, text: str) -> bool:
    try:
        return isinstance(next(json_records(path, text), (0, None))[1], dict)
    except UserError:
        return text.lstrip().startswith('{"')
