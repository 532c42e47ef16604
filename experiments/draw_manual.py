"""Run the manual's pages on design and empirical Bayes, and save the figure that each ends with."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
FIGURES = {"design.md": "design.png", "empirical_bayes.md": "prior.png"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/manual"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    for page, figure in FIGURES.items():
        exec("".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)), {})
        plt.savefig(out / figure, dpi=90)
        print(f"wrote {out / figure}", flush=True)


if __name__ == "__main__":
    main()
