"""Evaluates a model on a benchmark: `python eval.py --bench=oddgrid`."""

from oddgrid.cli.evaluate import main

if __name__ == "__main__":
    main()
