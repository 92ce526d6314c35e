"""The process that serves HTTP."""

from __future__ import annotations

import asyncio
import logging
import socket

import uvicorn

from umekomi import SetupError
from umekomi_server.gateways.http.app import application
from umekomi_server.gateways.http.middleware import Guard
from umekomi_server.gateways.relay import Relay
from umekomi_server.processes.channel import Link


def run(link: Link) -> None:
    asyncio.run(_serve(Relay(link)))


async def _serve(relay: Relay) -> None:
    settings = relay.settings
    (port,) = relay.earlier_ports or [settings.http_port]
    config = uvicorn.Config(
        Guard(application(relay), settings, relay.bearer_key),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        limit_concurrency=2048,
    )
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    try:
        config.load()
    except OSError as error:
        raise SetupError(f"the TLS certificate {settings.tls_cert} or its key can't be loaded: {error}") from None
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, port), family=family, backlog=2048)
    except OSError as error:
        raise SetupError(f"can't listen on {settings.host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    server = uvicorn.Server(config)
    relay.on_stop(lambda: setattr(server, "should_exit", True))
    relay.link.say_ready({"ports": [listener.getsockname()[1]]})
    await server.serve([listener])
