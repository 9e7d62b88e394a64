"""Devices and hosts, sharding rules and checkpoints. Internal."""

__all__: list[str] = []
