"""The `key` command. What is asked for goes to standard output, and what was done to the file to standard error."""

from __future__ import annotations

import argparse
import contextlib
import functools
import socket
import sys

from umekomi_server.cli.settings_flags import add_flags, configuration_source
from umekomi_server.serving.keys import SHARED_USER, KeyFile, Keys
from umekomi_server.settings import ServerSettings
from umekomi_shared.addresses import Address
from umekomi_shared.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--user", metavar="NAME", help=f"whose key to print, and to make if need be; by default {SHARED_USER}"
    )
    action.add_argument("--revoke", metavar="NAME", help="remove a user; a running server follows within five seconds")
    action.add_argument("--list", action="store_true", help="print the users' names")
    parser.add_argument("--http", action="store_true", help="print HTTP's bearer key instead")
    parser.add_argument(
        "--replace",
        action="store_true",
        help="with --user, renew that user's key; alone, renew the whole file, which a server takes up when restarted",
    )
    parser.add_argument("--config", help="the server's, for its key file, host and port ($UMEKOMI_CONFIG)")
    add_flags(parser, ServerSettings, only=("host", "port", "key_file"))
    parser.set_defaults(run=_key)


def _key(arguments: argparse.Namespace) -> None:
    source = configuration_source(arguments)
    settings = source.server_values()
    file = KeyFile(settings.get("key_file", ServerSettings.key_file))
    if arguments.list or arguments.revoke is not None:
        if arguments.replace or arguments.http:
            raise SetupError("--replace and --http don't go with --list or --revoke")
        _list(file) if arguments.list else _revoke(file, arguments.revoke)
        return
    user = SHARED_USER if arguments.user is None else arguments.user
    keys = (
        _renew_file(file) if arguments.replace and arguments.user is None else _with_user(file, user, arguments.replace)
    )
    host = settings.get("host", "0.0.0.0")
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    address = Address(host, settings.get("port", ServerSettings.port), keys.credentials(user))
    print(keys.bearer(user) if arguments.http else address.connection_string)


def _list(file: KeyFile) -> None:
    names = file.read().users
    _say(f"read {file.path}")
    sys.stdout.writelines(f"{name}\n" for name in names)


def _revoke(file: KeyFile, user: str) -> None:
    file.read()  # A file that isn't there is an error, before its folder is made.
    with file.locked():
        keys = file.read()
        if user not in keys.users:
            raise SetupError(f"{file.path} has no user {user!r}; it has {', '.join(keys.users) or 'none'}")
        file.write(keys.without(user))
    _say(f"removed {user} from {file.path}")


def _renew_file(file: KeyFile) -> Keys:
    with file.locked():
        names = [SHARED_USER]
        with contextlib.suppress(SetupError):  # This is also the way to replace a file that is damaged.
            names += file.read().users
        file.write(keys := functools.reduce(Keys.with_new_key, names, Keys.new()))
    _say(f"made {file.path} anew; once the server restarts, each user needs their new key")
    return keys


def _with_user(file: KeyFile, user: str, is_renewed: bool) -> Keys:
    if file.exists() and not is_renewed and user in (keys := file.read()).users:
        _say(f"read the key of {user} from {file.path}")
        return keys
    with file.locked():
        is_new = not file.exists()
        keys = Keys.new() if is_new else file.read()
        if is_renewed or user not in keys.users:
            file.write(keys := keys.with_new_key(user))
    if is_new:
        _say(f"made the new file {file.path}; if the server uses another, name that with --key-file or --config")
    _say(f"made a key for {user} in {file.path}")
    return keys


def _say(message: str) -> None:
    print(f"umekomi-server: {message}", file=sys.stderr)
