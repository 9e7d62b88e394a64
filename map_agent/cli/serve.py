"""`map-agent serve`."""

import argparse
import contextlib
import os

from map_agent.cli.flags import add_agent_flags, apply_pixel_limits, choose_agent
from oddgrid.cli.command import natural, positive
from oddgrid.cli.models import add_model_flags, open_model
from oddgrid.io import terminal
from oddgrid.io.errors import require


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs --key_env (default: 127.0.0.1)")
    add("--port", type=natural, default=8000, help="0 takes any free one (default: 8000)")
    add("--key_env", metavar="NAME", help="the variable that holds the key which clients must send")
    add("--queue", type=positive, default=64, metavar="N", help="requests at once, before others get 429 (default: 64)")
    add("--max_request_mb", type=positive, default=256, metavar="N", help="the largest request (default: 256)")
    add_agent_flags(parser, has_bands=False)
    add_model_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from map_agent.serving import Limits, Server
    from map_agent.serving.server import check_address

    agent, key = choose_agent(flags), os.environ.get(flags.key_env or "", "").strip()
    require(key or not flags.key_env, f"The environment variable {flags.key_env} holds no key.")
    check_address(flags.host, key)
    limits = Limits(flags.max_request_mb * 2**20, tokens=flags.max_tokens or Limits.tokens, queue=flags.queue)
    if agent.name != "direct":
        apply_pixel_limits(flags)
    # Without an agent, a request's own limit on tokens is the call's, and --max_tokens only caps it.
    model = open_model(flags, raise_limits=agent.name != "direct")
    with Server(model, agent, flags.host, flags.port, key, limits) as server, contextlib.suppress(KeyboardInterrupt):
        terminal.say(f"Serving {server.name} with --agent={agent.name} at {server.url}")
        server.serve_forever()
