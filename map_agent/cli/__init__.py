"""The `map-agent` command, and the flags of `eval.py --bench=uhr_micro`."""

__all__: list[str] = []
