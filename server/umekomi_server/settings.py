"""The settings of `serve` and `train`. Each field is a flag, an UMEKOMI_ variable and, for `serve`, a TOML key."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from umekomi_server.model.devices import DEVICES
from umekomi_shared.addresses import DEFAULT_PORT, Address, is_loopback
from umekomi_shared.errors import SetupError
from umekomi_shared.option_flags import flag_of

DEFAULT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SEGMENTERS = ("jumanpp", "mecab-juman", "mecab-ipadic", "mecab-unidic", "sudachi-a", "sudachi-b", "sudachi-c", "none")
CHOOSE_A_SEGMENTER = f"pass --segmenter with the one that it was trained with: {', '.join(SEGMENTERS)}"
MIB = 1024 * 1024


def _setting(default: Any, help: str, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **more})


@dataclass(frozen=True)
class _Checked:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(path := getattr(self, field.name), os.PathLike):
                object.__setattr__(self, field.name, os.fspath(path))
            value, rules = getattr(self, field.name), field.metadata
            minimum, maximum = rules.get("minimum"), rules.get("maximum", math.inf)
            if value not in rules.get("choices", [value]):
                raise SetupError(f"{flag_of(field.name)} is {value!r}; it must be one of {', '.join(rules['choices'])}")
            if minimum is not None and value is not None and not minimum <= value <= maximum:
                raise SetupError(f"{flag_of(field.name)} is {value}; it must be from {minimum} to {maximum}")


@dataclass(frozen=True)
class ModelSettings(_Checked):
    """What decides the vectors and where they are computed. `Embedder`, training and Ray take these too."""

    model: str = _setting(DEFAULT_MODEL, "a hub name, a folder, a zip, or a word2vec file")
    revision: str | None = _setting(None, "a hub model's commit, tag or branch; by default main")
    segmenter: str = _setting("auto", "what cuts text into words", choices=("auto", *SEGMENTERS))
    word_form: str = _setting(
        "auto", "what the model is given of each word", choices=("auto", "surface", "lemma", "normalized")
    )
    jumanpp: str = _setting("jumanpp", "the command that runs Juman++")
    device: str = _setting("auto", "cpu, or GPUs such as cuda:0,cuda:1; auto takes every GPU, else the CPU")
    precision: str = _setting(
        "auto", "auto is float16 on a GPU, and int16 on an x86 CPU", choices=("auto", "float32", "bfloat16", "int8")
    )
    pooling_layer: tuple[int, ...] | None = _setting(None, "the default layer or layers", type=int, nargs="+")
    pooling_strategy: str | None = _setting(None, "the default strategy")
    max_seq_len: int | None = _setting(None, "tokens in a window; the model's own by default", type=int, minimum=8)
    max_text_chars: int = _setting(1_000_000, "the longest text", type=int, minimum=1)
    max_reply_bytes: int = _setting(512 * MIB, "the largest reply to one chunk", type=int, minimum=1)
    stuck_seconds: float = _setting(30.0, "how long a silent worker is given", type=float, minimum=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        accelerators = "|".join(kind for kind in DEVICES if kind != "cpu")
        device = f"(cpu|({accelerators})(:[0-9]+)?)"
        if not re.fullmatch(f"auto|{device}(,{device})*", self.device):
            raise SetupError(f"--device is {self.device!r}; it must be auto, cpu, or GPUs such as cuda:0,cuda:1")


@dataclass(frozen=True)
class ServedModelSettings(ModelSettings):
    """What each of a server's models may choose for itself."""

    tokenizers: int | None = _setting(None, "tokenizer processes; sized by the cores by default", type=int, minimum=1)


@dataclass(frozen=True)
class ServerSettings(_Checked):
    """What a server's models share. These can't change while it runs."""

    host: str = _setting("127.0.0.1", "the address to listen on; any but loopback turns on encryption and a key")
    port: int = _setting(DEFAULT_PORT, "0 takes a free port", type=int, minimum=0, maximum=65535)
    auth: bool = _setting(False, "ask for the key on loopback too, as behind a proxy")
    no_auth: bool = _setting(False, "serve a trusted network with no key and no encryption")
    key_file: str = _setting("~/.config/umekomi/key", "where the keys are kept")
    http_port: int | None = _setting(None, "also serve HTTP and the web page", type=int, minimum=0, maximum=65535)
    tls_cert: str | None = _setting(None, "a PEM certificate, to serve HTTPS")
    tls_key: str | None = _setting(None, "its private key, if that is in another file")
    bert_serving_ports: str | None = _setting(None, "also serve bert-serving-client, as in 5555,5556")
    max_message_bytes: int = _setting(16 * MIB, "the largest request", type=int, minimum=64 * 1024)
    max_queued_bytes: int = _setting(1024 * MIB, "requests and replies held at once", type=int, minimum=64 * 1024)
    drain_seconds: float = _setting(60.0, "how long SIGTERM waits for accepted work", type=float, minimum=0)
    log_level: str = _setting("info", "the least that is logged", choices=("debug", "info", "warning", "error"))
    log_format: str = _setting("text", "json is one object on each line", choices=("text", "json"))
    log_usage_seconds: float = _setting(600.0, "how often use by user is logged", type=float, minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.auth and self.no_auth:
            raise SetupError("--auth and --no-auth contradict each other")
        if self.tls_key and not self.tls_cert:
            raise SetupError("--tls-key needs --tls-cert")
        if self.bert_serving_ports and not re.fullmatch("[0-9]{1,5},[0-9]{1,5}", self.bert_serving_ports):
            raise SetupError("--bert-serving-ports takes two ports, as in 5555,5556")
        if self.bert_serving_ports and self.needs_key:
            raise SetupError("the bert-serving protocol can't be secured, so off loopback it needs --no-auth")

    @property
    def needs_key(self) -> bool:
        return self.auth or not (self.no_auth or is_loopback(self.host))

    def http_url(self, host: str, port: int) -> str:
        return f"http{'s' if self.tls_cert else ''}://{Address(host, port)}"


@dataclass(frozen=True)
class TrainingSettings(_Checked):
    task: str = _setting(
        "auto", "whether the labels are classes or scores", choices=("auto", "classification", "regression")
    )
    class_weights: str = _setting(
        "balanced", "balanced lets each class count as much, however few its texts", choices=("balanced", "none")
    )
    train_layers: str = _setting("1", "how many of the last layers learn beside the head: 0, 1, 2, ... or all")
    epochs: int = _setting(3, "passes over the texts; the best is kept", type=int, minimum=1)
    batch_size: int = _setting(16, "texts in a step", type=int, minimum=1)
    learning_rate: float | None = _setting(
        None, "by default 2e-3, 4e-4 or 5e-5 for 0, 1 or more layers", type=float, minimum=0
    )
    validation_share: float = _setting(
        0.1, "of each class, without --validation", type=float, minimum=0.001, maximum=0.9
    )
    seed: int = _setting(0, "for the split, the order and the new weights", type=int, minimum=0, maximum=2**32 - 1)


def reachable_host(host: str) -> str:
    """Where this machine reaches a server that listens on that host."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
