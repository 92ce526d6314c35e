"""The `health` command, for a container's health check. It needs no key, and finds the server as `serve` placed it."""

from __future__ import annotations

import argparse
import http.client
import ssl

from umekomi_server.cli.settings_flags import add_flags, configuration_source
from umekomi_server.settings import ServerSettings, reachable_host
from umekomi_shared.errors import SetupError, UnreachableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="the server's ($UMEKOMI_CONFIG)")
    add_flags(parser, ServerSettings, only=("host", "http_port", "tls_cert"))
    parser.set_defaults(run=_health)


def _health(arguments: argparse.Namespace) -> None:
    settings = configuration_source(arguments).server_values()
    host, port = reachable_host(settings.get("host", ServerSettings.host)), settings.get("http_port")
    if not port:
        raise SetupError("health needs the server's --http-port")
    connection = http.client.HTTPConnection(host, port, timeout=5)
    if settings.get("tls_cert"):  # The certificate is for the server's public name, and nothing secret is sent.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=5, context=context)
    try:
        connection.request("GET", "/health")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"no server answers on port {port}: {error}") from None
    if status != 200:
        raise UnreachableError(f"the server on port {port} can't answer now; `umekomi status` says why")
