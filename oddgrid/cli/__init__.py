"""The commands: flags in, calls out. Heavy imports wait until the flags have been read."""

__all__: list[str] = []
