"""Finds the packages; everything else is declared in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["oddgrid*", "map_agent*"]), "oddgrid.configs"],
    # configs/ sits beside train.py for those who clone, and inside the package for those who install.
    package_dir={"oddgrid.configs": "configs"},
    package_data={"": ["py.typed", "*.jinja", "*.js"]},
)
