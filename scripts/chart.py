"""Draw the speed-ups by category. It needs matplotlib.

python scripts/chart.py docs/speed-ups.svg 360M.json 1.7B.json   # from `anpd bench --json`
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {
    "lookup": ("prompt lookup", "#bbbbbb"),
    "no-draft": ("anpd, kernels alone", "#8fc1e3"),
    "anpd": ("NGramAssistant", "#0060a8"),
    "low-bit": ("QuantizedAssistant", "#003050"),
}


def main(target, *sources):
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(len(sources), figsize=(10.5, 2.9 * len(sources)), squeeze=False, layout="constrained")
    for (panel,), source in zip(panels, sources):
        run = json.loads(Path(source).read_text())
        peers = [name for name in run["summary"] if name.startswith("llama.cpp")]
        styles = BARS | {name: (name, colour) for name, colour in zip(peers, ("#f2c766", "#e69f00", "#a35c00"))}
        names, categories = [name for name in styles if name in run["summary"]], run["summary"]["plain"]["categories"]
        for index, name in enumerate(names):
            figures = run["summary"][name]
            values = [*(figures["categories"][category]["speed_up"] for category in categories), figures["speed_up"]]
            places = [place + (index + 0.5) * 0.84 / len(names) - 0.42 for place in range(len(values))]
            bars = panel.bar(places, values, 0.84 / len(names), label=styles[name][0], color=styles[name][1])
            panel.bar_label(bars, fmt="%.1f", fontsize=7)
        panel.axhline(1, color="black", linewidth=0.6)
        panel.set_xticks(range(len(categories) + 1), [*categories, "all"])
        panel.set_title(f"{run['model'].rpartition('/')[2]}, {run['dtype']}", loc="left")
        panel.set_ylabel("speed-up over plain generate")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(y=0.2)
        panel.legend(frameon=False, ncols=5, loc="upper left")
    figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
