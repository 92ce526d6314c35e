"""The process that serves HTTP."""

from __future__ import annotations

import asyncio
import logging
import socket

import uvicorn

from umekomi import SetupError
from umekomi_server.gateways.gateway import MAX_HTTP_CONNECTIONS, Gateway
from umekomi_server.gateways.http.app import application
from umekomi_server.gateways.http.middleware import AccessMiddleware
from umekomi_server.processes.channel import Channel


def run(channel: Channel) -> None:
    asyncio.run(_serve(Gateway(channel)))


async def _serve(gateway: Gateway) -> None:
    settings = gateway.settings
    (port,) = gateway.earlier_ports or [settings.http_port or 0]
    config = uvicorn.Config(
        AccessMiddleware(application(gateway), gateway),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        lifespan="off",
        http="h11",  # httptools loses the body of a request that offers HTTP/2, as Java's and curl --http2's do.
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        limit_concurrency=MAX_HTTP_CONNECTIONS,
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
    gateway.report_ready([listener.getsockname()[1]], stop=lambda: setattr(server, "should_exit", True))
    await server.serve([listener])
