"""The flags that join several hosts."""

import argparse

from oddgrid.cli.command import natural, positive
from oddgrid.io import terminal


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hosts", "found without flags on a TPU slice and under Slurm").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where host 0 listens")
    add("--num_hosts", type=positive, metavar="N", help="1 runs alone, wherever this is")
    add("--host_index", type=natural, metavar="I", help="this host's, from 0")
    add("--host_timeout", type=positive, default=100, metavar="SECONDS", help="until a silent host ends the run")


def join_hosts(flags: argparse.Namespace) -> None:
    from oddgrid.distributed import hosts

    hosts.join(flags.coordinator, flags.num_hosts, flags.host_index, flags.host_timeout)
    if not hosts.is_lead():
        terminal.mute()
