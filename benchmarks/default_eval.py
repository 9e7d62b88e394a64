"""Times `eval.py --bench=uhr_micro`, as a newcomer first runs it, beside the same command at an earlier commit.

    python benchmarks/default_eval.py [--baseline=506f723]

Each side starts with an empty cache of data and compiled programs. The models must have been downloaded already.
Replies are compared on the calls that both sides make. Run it in a clone, and run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workload import checkout

from oddgrid.io.journal import read_journal

_ROOT = Path(__file__).parents[1]


def _evaluate(code: Path) -> tuple[float, dict[str, str]]:
    """The seconds, and the reply to each call."""
    with tempfile.TemporaryDirectory() as folder:
        empty = {name: f"{folder}/{name}" for name in ("ODDGRID_CACHE", "JAX_COMPILATION_CACHE_DIR", "TFDS_DATA_DIR")}
        command, began = [sys.executable, "eval.py", "--bench=uhr_micro", f"--out={folder}/out"], time.perf_counter()
        subprocess.run(command, cwd=code, env=os.environ | empty, stdout=sys.stderr, check=True)
        seconds, rows = time.perf_counter() - began, read_journal(Path(folder, "out", "samples.jsonl"))
    calls = [(row["id"], call) for row in rows for call in row["trace"]]
    return seconds, {json.dumps([id, call["prompt"], call["views"]]): call["reply"] for id, call in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", default="506f723", metavar="COMMIT")
    with checkout(parser.parse_args().baseline) as folder:
        (before, old), (now, new) = _evaluate(folder), _evaluate(_ROOT)
    shared = old.keys() & new.keys()
    figures = {
        "share_of_the_time": now / before,
        "seconds": {"baseline": before, "now": now},
        "calls": {"baseline": len(old), "now": len(new), "shared": len(shared)},
        "same_replies": sum(old[call] == new[call] for call in shared),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
