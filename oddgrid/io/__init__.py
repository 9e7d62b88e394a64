"""Files, Cloud Storage, the hub, images and the terminal. Internal: only its exceptions are public, in `oddgrid`."""

__all__: list[str] = []
