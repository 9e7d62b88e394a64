"""Training configs. Installed as `oddgrid.configs`."""
