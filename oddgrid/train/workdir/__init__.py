"""The folder of a run: its settings, inputs and checkpoints, and the models in it."""
