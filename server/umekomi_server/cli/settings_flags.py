"""Settings as command-line flags, each with an environment variable."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import os
import re
from collections.abc import Collection
from typing import Any

from umekomi_server.configuration import ConfigurationSource
from umekomi_server.settings import ServedModelSettings, ServerSettings, TrainingSettings
from umekomi_shared.errors import SetupError
from umekomi_shared.option_flags import flag_of

_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_PREFIX = "UMEKOMI_"
# Variables with our prefix that are not settings: the client's, the tests', and those of deploy/haproxy.cfg.
_OF_OTHER_PROGRAMS = re.compile(r"SERVER|DATA|PROXY|(FIRST|SECOND)(_HTTP)?")
# Kubernetes describes each Service in variables that begin with its name, such as UMEKOMI_SERVICE_HOST.
_SERVICE_LINK = re.compile(r"(\w+_)?(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")


def add_flags(parser: argparse.ArgumentParser, settings: Any, only: Collection[str] = (), repeated: str = "") -> None:
    for field in dataclasses.fields(settings):
        if only and field.name not in only:
            continue
        rules = {name: rule for name, rule in field.metadata.items() if name in ("type", "nargs", "choices")}
        rules |= {"action": "append"} if field.name == repeated else {}
        shown = "" if field.default is None or field.default is False else f"; default {field.default}"
        parser.add_argument(
            flag_of(field.name),
            help=f"{field.metadata['help']} (${_variable(field.name)}{shown})",
            **({"action": "store_const", "const": True} if field.default is False else rules),
        )


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Repeat --model, as NAME=MODEL, to serve several. The first is the default."
    parser.add_argument("--config", help="a TOML file of settings and models; SIGHUP reads it again ($UMEKOMI_CONFIG)")
    add_flags(parser, ServedModelSettings, repeated="model")
    add_flags(parser, ServerSettings)


def given_settings(arguments: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """The settings that the user gave: by flag, or else by environment variable."""
    return given_variables(arguments, settings) | given_flags(arguments, settings)


def given_flags(arguments: argparse.Namespace, *kinds: Any) -> dict[str, Any]:
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def given_variables(arguments: argparse.Namespace, *kinds: Any) -> dict[str, Any]:
    """Those that stand for a flag which the command has, and which was not given."""
    variables = _variables()
    return {
        field.name: _parsed(variables[field.name.upper()], field)
        for kind in kinds
        for field in dataclasses.fields(kind)
        if field.name.upper() in variables and getattr(arguments, field.name, "") is None
    }


def configuration_source(arguments: argparse.Namespace) -> ConfigurationSource:
    kinds, file = (ServerSettings, ServedModelSettings), arguments.config or _variables().get("CONFIG")
    return ConfigurationSource(given_flags(arguments, *kinds), given_variables(arguments, *kinds), file)


def _variables() -> dict[str, str]:
    """The settings in the environment, without their prefix. A misspelt one is an error, so that it is noticed."""
    kinds = (ServerSettings, ServedModelSettings, TrainingSettings)
    known = ["CONFIG", *(field.name.upper() for kind in kinds for field in dataclasses.fields(kind))]
    found = {}
    for variable, text in os.environ.items():
        name = variable[len(_PREFIX) :]
        if not variable.upper().startswith(_PREFIX) or not text or _OF_OTHER_PROGRAMS.fullmatch(name):
            continue
        if _SERVICE_LINK.fullmatch(name) or (name.endswith("PORT") and re.match("(tcp|udp|sctp)://", text)):
            continue
        if name not in known or not variable.startswith(_PREFIX):
            near = difflib.get_close_matches(name.upper(), known, 1, 0.5)
            advice = f"did you mean {_PREFIX}{near[0]}?" if near else "unset it, or give it another prefix"
            raise SetupError(f"{variable} is set, but there is no such setting; {advice}")
        found[name] = text
    return found


def _parsed(text: str, field: dataclasses.Field[Any]) -> Any:
    read = field.metadata.get("type", str)
    try:
        if field.default is False:
            return _YES_OR_NO[text.lower()]
        return [read(part) for part in text.replace(",", " ").split()] if "nargs" in field.metadata else read(text)
    except (KeyError, ValueError):
        raise SetupError(f"{_variable(field.name)} is {text!r}, which {flag_of(field.name)} doesn't take") from None


def _variable(name: str) -> str:
    return _PREFIX + name.upper()
