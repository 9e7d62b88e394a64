"""The model under training, and how it spends memory."""
