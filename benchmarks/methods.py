"""GRPO, the exact method and continued SFT from one warm-up of the tiny model, at equal steps and at equal time.

    python benchmarks/methods.py [--seeds 0 1 2] [--steps=150] [--out=runs/methods]

Every run is the cpu preset but for `objective.name` and `grpo.steps`, so each lays its curriculum and its learning
rate out over its own steps. For equal time, a method gets as many steps as it takes in the time of GRPO's. Time is
the median step's times the steps, which leaves out compilation and validation. Run nothing else meanwhile.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from oddgrid.distributed import process
from oddgrid.io import files, terminal
from oddgrid.report import tables

_METHODS = ("grpo", "exact", "sft")


class _Result(NamedTuple):
    steps: int
    seconds: float
    accuracy: float


def _train(workdir: Path, seed: int, steps: int, base: Path | None = None, method: str = "grpo") -> _Result:
    import jax
    from oddgrid.configs.grpo_curriculum import get_config

    from oddgrid.train import train

    config: Any = get_config("cpu", objective=method)
    config.seed, config.grpo.steps, config.grpo.validate_every = seed, steps, max(steps, 1)
    if base:
        config.model.name, config.warmup.steps = str(base / "export"), 0
    rows = train(config, workdir)
    jax.clear_caches()  # Or the programs of so many runs use up the memory mappings that a process may have.
    each = [row["seconds"] for row in rows if row["stage"] != "warmup" and "seconds" in row]
    return _Result(steps, steps * statistics.median(each or [0]), rows[-1]["val_accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    flags = parser.parse_args()
    process.configure()

    found: dict[str, list[_Result]] = {}
    for seed in flags.seeds:
        base = flags.out.resolve() / f"seed{seed}" / "warmup"
        own = {"warm-up alone": _train(base, seed, 0)}
        for method in _METHODS:
            own[method] = _train(base.with_name(f"{method}-{flags.steps}"), seed, flags.steps, base, method)
        for method in _METHODS[1:]:
            steps = max(round(flags.steps * own["grpo"].seconds / own[method].seconds), 1)
            own[f"{method}, equal time"] = _train(base.with_name(f"{method}-{steps}"), seed, steps, base, method)
        for name, result in own.items():
            found.setdefault(name, []).append(result)

    rows = []
    for name, results in found.items():
        taken, seconds, accuracy = map(statistics.fmean, zip(*results, strict=True))
        each = (f"{100 * result.accuracy:.1f}" for result in results)
        rows.append([name, f"{taken:.0f}", f"{seconds:.0f}", *each, f"{100 * accuracy:.1f}"])
    columns = ["method", "steps", "seconds", *(f"seed {seed}" for seed in flags.seeds), "mean"]
    table = terminal.Table("Greedy accuracy (%) on 420 small generated grids of unseen icons", columns, rows)
    terminal.show(table)
    files.write_atomically(flags.out / f"table-{flags.steps}.md", tables.as_markdown(table))


if __name__ == "__main__":
    main()
