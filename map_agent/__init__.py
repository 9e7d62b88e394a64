"""Questions about tiny objects in very large aerial images: the UHR-Micro benchmark and a crop-zoom agent.

The public names are those in each subpackage's `__all__`.
"""

__all__: list[str] = []
