"""Trains a vision-language model with GRPO: `python train.py --config=configs/grpo_curriculum.py`."""

from oddgrid.cli.train import main

if __name__ == "__main__":
    main()
