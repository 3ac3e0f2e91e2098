"""Sum up a benchmark's runs, and print them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from anpd.cli.terminal import console, harmless, say
from anpd.defaults import PLAIN

_TABLES = {"Speed-up": "{speed_up:.2f}x", "Tokens a pass": "{tokens_per_pass:.2f}", "Same output": "{same} of {runs}"}
_COLUMNS = 4  # at most so many contenders in one table, so that it fits 80 characters


@dataclass(frozen=True)
class Run:
    """One contender's answer to one prompt, or to one batch."""

    prompt: str
    category: str
    contender: str
    tokens: int
    longest: int  # the tokens of the longest row, for which plain decoding makes as many passes
    passes: int
    seconds: float
    speed_up: float  # tokens a second, divided by those of plain decoding on the same prompt
    first_difference: int | None  # the index of the first new token that differs from the reference's
    logit_gap: float | None  # how far apart the two differing tokens were in the reference's logits
    reason: str | None
    slowed_by: tuple[str, ...] = ()


def _figures(runs: Sequence[Run]) -> dict[str, float]:
    return {
        "speed_up": geometric_mean(run.speed_up for run in runs),
        "worst_speed_up": min(run.speed_up for run in runs),
        "tokens_per_second": geometric_mean(max(run.tokens, 1) / run.seconds for run in runs),
        "tokens_per_pass": geometric_mean(max(run.longest, 1) / run.passes for run in runs),
        "same": sum(run.first_difference is None for run in runs),
        "runs": len(runs),
    }


def by_contender(runs: Sequence[Any]) -> dict[str, list[Any]]:
    return {name: [x for x in runs if x.contender == name] for name in dict.fromkeys(x.contender for x in runs)}


def summary(runs: Sequence[Run]) -> dict[str, Any]:
    """For each contender, its figures over all prompts and for each category."""
    result = {}
    for name, selected in by_contender(runs).items():
        groups = {run.category: [other for other in selected if other.category == run.category] for run in selected}
        result[name] = {
            **_figures(selected),
            "categories": {key: _figures(group) for key, group in groups.items()},
        }
    return result


def show(setup: dict[str, Any], runs: Sequence[Run]) -> None:
    figures = summary(runs)
    decoding = f"temperature {setup['temperature']}" if setup["temperature"] else "greedy"
    say(f"{setup['model']}, {setup['dtype']}, {decoding}, up to {setup['max_new_tokens']} tokens", "bold")
    say(f"{setup['hardware']}. Geometric means, prefill included.")
    say(f"Plain generate: {figures[PLAIN]['tokens_per_second']:.1f} tokens a second.")
    others = [name for name in figures if name != PLAIN]
    groups = [others[at : at + _COLUMNS] for at in range(0, len(others), _COLUMNS)]
    for (title, cell), names in itertools.product(_TABLES.items(), groups):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        table.add_column(title, overflow="fold")
        for name in names:
            table.add_column(Text(name.replace(" ", "\n", 1)), justify="right", no_wrap=True)
        for category in figures[PLAIN]["categories"]:
            cells = (cell.format(**figures[name]["categories"][category]) for name in names)
            table.add_row(Text(harmless(category)), *cells)
        table.add_row("all", *(cell.format(**figures[name]) for name in names), style="bold")
        if "speed_up" in cell:
            table.add_row("worst prompt", *(f"{figures[name]['worst_speed_up']:.2f}x" for name in names))
        say("")
        console().print(table)

    if setup["reference"] != PLAIN:
        say(f"The model is quantised, so answers are compared with those of {setup['reference']}.", "dim")
    if setup["temperature"] and any(name.startswith(("draft", "llama.cpp")) for name in figures):
        say("A draft model and llama.cpp use a seed in their own ways, so their sampled output differs.", "dim")
    for run in runs:
        if run.logit_gap is not None and not setup["temperature"]:
            where = f"{run.contender}, prompt {run.prompt}"
            say(
                f"{where}: first differs at token {run.first_difference}, by {run.logit_gap:.3f} in logits",
                "dim",
            )
    for reason in dict.fromkeys(run.reason for run in runs if run.reason):
        say(f"anpd drafted less than it could: {reason}", "yellow")
    show_causes(runs)


def show_table(columns: dict[str, str], figures: dict[str, dict[str, Any]]) -> None:
    """Print a row for each contender. `columns` gives each column's title, and the format of its cells."""
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    for name, own in figures.items():
        table.add_row(Text(name), *(cell.format(**own) for cell in columns.values()))
    console().print(table)


def show_causes(runs: Iterable[Any]) -> None:
    for cause in dict.fromkeys(cause for run in runs for cause in run.slowed_by):
        say(f"anpd was slowed: {cause}", "yellow")
