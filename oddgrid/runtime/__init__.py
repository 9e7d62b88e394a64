"""Devices, checkpoints, metric writers and files. Internal: only `oddgrid.UserError` is public."""

__all__: list[str] = []
