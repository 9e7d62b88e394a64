"""The report page, its charts, tables and intervals. Internal: its public names are in `oddgrid.evaluation`."""

__all__: list[str] = []
