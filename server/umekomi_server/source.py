"""Where a model's files are: in a folder, in a zip, in the hub's cache, or in one word2vec file."""

from __future__ import annotations

import json
import re
import zipfile
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from umekomi_shared.errors import SetupError

CONFIGS = ("config.json", "bert_config.json")
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_FILE_NAME = re.compile(r".*\.(zip|bin|vec|txt|gz|bz2)")
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "training_args.bin"]


class Source:
    """A model's files. A zip is read where it lies, so that nothing is left to clean up."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path
        self._root: Path | zipfile.Path = Path(path)
        self.is_word2vec = self._root.is_file() and not path.lower().endswith(".zip")
        if self._root.is_file() and not self.is_word2vec:
            self._root = _folder_in_zip(path)
        if not self.is_word2vec and not any(map(self.has, (*CONFIGS, "modules.json"))):
            raise SetupError(f"{name} has no config.json or bert_config.json, so it is not a model's folder")

    @classmethod
    def find(cls, name: str) -> Source:
        """A path if there is one, else a download from the hub."""
        path = Path(name).expanduser()
        if path.exists():
            return cls(name, str(path.absolute()))
        if not _HUB_NAME.fullmatch(name) or _FILE_NAME.fullmatch(name) or name.startswith("."):
            raise SetupError(f"there is no file or folder {name}")
        return cls(name, _download(name))

    def has(self, file: str) -> bool:
        return not self.is_word2vec and (self._root / file).is_file()

    def read(self, file: str) -> bytes:
        if not self.has(file):
            raise SetupError(f"{self.name} has no {file}")
        return (self._root / file).read_bytes()

    def json(self, file: str) -> Any:
        """The file's content, or an empty dict where there is no such file."""
        try:
            return json.loads(self.read(file)) if self.has(file) else {}
        except ValueError as error:
            raise SetupError(f"{file} in {self.name} is not valid JSON: {error}") from None

    def on_disk(self, file: str = "") -> Path | None:
        return self._root / file if isinstance(self._root, Path) else None

    @cached_property
    def encoder_folder(self) -> str:
        """Old sentence-transformers models keep the encoder in a subfolder."""
        modules = self.json("modules.json")
        return f"{modules[0]['path']}/" if modules and modules[0].get("path") else ""

    @cached_property
    def config(self) -> dict[str, Any]:
        found = self.json(self.encoder_folder + CONFIGS[0]) or self.json(self.encoder_folder + CONFIGS[1])
        return {"model_type": "bert", **found}

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.json(self.encoder_folder + "tokenizer_config.json")

    @cached_property
    def wordpieces(self) -> list[str] | None:
        """The entries of vocab.txt. Some are white space, so nothing is stripped but the line ends."""
        file = self.encoder_folder + "vocab.txt"
        if not self.has(file):
            return None
        try:
            return re.split("\r?\n", self.read(file).decode("utf-8-sig").removesuffix("\n").removesuffix("\r"))
        except UnicodeDecodeError:
            raise SetupError(f"vocab.txt in {self.name} is not UTF-8") from None


def _folder_in_zip(path: str) -> zipfile.Path:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise SetupError(f"{path} is not a whole zip file; download it again") from None
    marks = [
        PurePosixPath(name) for name in archive.namelist() if PurePosixPath(name).name in (*CONFIGS, "modules.json")
    ]
    depth = min((len(mark.parts) for mark in marks), default=0)
    folders = sorted({"".join(f"{part}/" for part in mark.parts[:-1]) for mark in marks if len(mark.parts) == depth})
    if len(folders) > 1:
        raise SetupError(f"{path} holds several models ({', '.join(folders)}); unpack it and name one")
    return zipfile.Path(archive, folders[0] if folders else "")


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> str:
        return snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=_OTHER_FORMATS)

    try:
        folder = fetch("*.json", "*.txt", "*.model", "*.safetensors")
        # The older format is fetched only for the parts that have no other.
        parts = {config.parent for config in Path(folder).rglob("config.json") if "Pooling" not in config.parent.name}
        bare = [part.relative_to(folder) for part in parts if not any(part.glob("*.safetensors"))]
        return fetch(*[(part / "pytorch_model*.bin").as_posix() for part in bare]) if bare else folder
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"{name} is not a file or folder, and can't be fetched from the hub: {cause}") from error
