"""A server's configuration: its own settings and each of its models', from flags, a TOML file and variables."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import itertools
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from umekomi_server.settings import DEFAULT_MODEL, ServedModelSettings, ServerSettings
from umekomi_server.spec.files import printable
from umekomi_shared.errors import SetupError
from umekomi_shared.model_names import ANY_MODEL

_SERVER_FIELDS = {field.name: field for field in dataclasses.fields(ServerSettings)}
_MODEL_FIELDS = {field.name: field for field in dataclasses.fields(ServedModelSettings)}
_PATHS = ("key_file", "tls_cert", "tls_key")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: 'one string, such as "a" or "a,b"'}


class Configuration(NamedTuple):
    server: ServerSettings
    models: dict[str, ServedModelSettings]  # by the name that each is served under. The first is the default.
    names_a_model: bool  # If not, it has the built-in one.


class ConfigurationSource(NamedTuple):
    """A reload reads the file again. A model's own table wins over a flag, that over the file, that over a variable."""

    flags: dict[str, Any]  # Here and in `variables`, "model" is a string or a list, with any NAME= before each.
    variables: dict[str, Any]
    file: str | None

    def server_values(self) -> dict[str, Any]:
        """The settings outside the models' tables. A mistake in some other line must not hide a running server."""
        from_file: dict[str, Any] = {}
        if self.file:
            path = Path(self.file).expanduser()
            for line in itertools.takewhile(
                lambda line: not line.lstrip().startswith("["), _text_of(path).splitlines()
            ):
                with contextlib.suppress(tomllib.TOMLDecodeError, SetupError):
                    from_file |= _top_of_file(tomllib.loads(line), path)
        return self.variables | from_file | self.flags

    def read(self) -> Configuration:
        from_file, tables = _read_file(Path(self.file).expanduser()) if self.file else ({}, {})
        if tables and "model" in self.flags | from_file:
            raise SetupError(f"{self.file} names its models in tables, so leave out --model, or model above them")
        given = self.variables | from_file | self.flags
        if unknown := given.keys() - _SERVER_FIELDS.keys() - _MODEL_FIELDS.keys():
            raise SetupError(
                f"there is no setting {min(unknown)}{_advice(min(unknown), _SERVER_FIELDS | _MODEL_FIELDS)}"
            )
        server = ServerSettings(**{name: given[name] for name in given if name in _SERVER_FIELDS})
        names_a_model = bool(tables) or "model" in given
        if not tables:
            folder = (
                Path(self.file).expanduser().parent if self.file and "model" in from_file.keys() - self.flags else None
            )
            tables = _tables_of(given.get("model", DEFAULT_MODEL), folder)
        if given.get("revision") and len(tables) > 1:
            raise SetupError("a revision is one model's; with several, give it in that model's table in --config")
        shared, models = {name: given[name] for name in given if name in _MODEL_FIELDS}, {}
        for name, table in tables.items():
            if name == ANY_MODEL or not name.strip() or name.startswith("#") or not name.isprintable():
                raise SetupError(
                    f"a model can't be served as {name!r}; choose another name, as with --model NAME=MODEL"
                )
            try:
                models[name] = ServedModelSettings(**shared | table)
            except SetupError as error:
                raise SetupError(
                    f"for the model {name}, {error}" if self.file or len(tables) > 1 else str(error)
                ) from None
        return Configuration(server, models, names_a_model)


def _tables_of(entries: Any, folder: Path | None) -> dict[str, dict[str, Any]]:
    """What repeated --model flags stand for."""
    tables: dict[str, dict[str, Any]] = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        name, _, model = entry.partition("=")
        if "=" not in entry or os.path.exists(_model_path(entry, folder)):
            name = model = entry
        if not model:
            raise SetupError(f"--model {entry!r} names no model; write --model MODEL, or --model NAME=MODEL")
        if printable(name) in tables:
            raise SetupError(f"two models are named {printable(name)}; give each its own, as with --model NAME=MODEL")
        tables[printable(name)] = {"model": _model_path(model, folder) if folder else model}
    if not tables:
        raise SetupError("the list of models is empty")
    return tables


def _model_path(model: str, folder: Path | None) -> str:
    """A path in a file counts from that file's folder. A name that is not there may be the hub's."""
    expanded = os.path.expanduser(model)
    return str(folder / expanded) if folder and os.path.exists(folder / expanded) else expanded


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the settings at the top of the file, and the table of each model."""
    try:
        content = tomllib.loads(_text_of(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    if not content:  # An editor may be in the middle of saving it.
        raise SetupError(f"{path} has no settings")
    if content.get("models") == {}:
        raise SetupError(f"{path} has no model under [models]")
    tables = content.pop("models", {})
    if (
        isinstance(content.get("model"), dict)
        or not isinstance(tables, dict)
        or not all(isinstance(table, dict) for table in tables.values())
    ):
        raise SetupError(f"in {path}, each model must be a table that begins with [models.NAME]")
    top = _top_of_file(content, path)
    for name, table in tables.items():
        where = f"[models.{name}] of {path}"
        if misplaced := [key for key in table if key.replace("-", "_") in _SERVER_FIELDS]:
            raise SetupError(f"{misplaced[0]} in {where} is for the whole server; move it above the first table")
        if inner := [key for key in table if isinstance(table[key], dict)]:
            raise SetupError(f'in {path}, a name with a dot needs quotes, as in [models."{name}.{inner[0]}"]')
        tables[name] = table = _checked(table, _MODEL_FIELDS, where)
        if not (table.get("model") and isinstance(table["model"], str)):
            raise SetupError(f'{where} needs one model, as in model = "cl-nagoya/ruri-v3-310m"')
        table["model"] = _model_path(table["model"], path.parent)
    return top, tables


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path} can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not in UTF-8; save it in that encoding") from None


def _top_of_file(content: dict[str, Any], path: Path) -> dict[str, Any]:
    top = _checked(content, _SERVER_FIELDS | _MODEL_FIELDS, str(path), other_keys=["models"])
    return top | {name: str(path.parent / os.path.expanduser(top[name])) for name in _PATHS if name in top}


def _checked(
    table: dict[str, Any], fields: dict[str, dataclasses.Field[Any]], where: str, other_keys: Iterable[str] = ()
) -> dict[str, Any]:
    """The table by the names of the settings. Its keys are the flags' names, without the two dashes."""
    by_key, found = {name.replace("_", "-"): field for name, field in fields.items()}, {}
    for key, value in table.items():
        if key not in by_key:
            raise SetupError(f"{where} has {key}, which is no setting{_advice(key, [*by_key, *other_keys])}")
        field = by_key[key]
        kind = bool if field.default is False else field.metadata.get("type", str)
        is_list = isinstance(value, list) and ("nargs" in field.metadata or key == "model")
        items = value if is_list else [value]
        if not items or not all(type(item) is kind or (kind, type(item)) == (float, int) for item in items):
            raise SetupError(f"{key} in {where} must be {_TYPE_NAMES[kind]}")
        found[field.name] = items if "nargs" in field.metadata else value
    return found


def _advice(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name.lower(), list(known), 1, 0.7)
    return f"; did you mean {near[0]}?" if near else "; `umekomi-server serve --help` lists them"
