"""Devices, checkpoints, metric writers and files. Internal: only its exceptions are public, in `oddgrid`."""

__all__: list[str] = []
