"""The one place that loads a model. A pipeline has two stages: a tokenizer, and an engine that runs the weights.

The stages may live in different processes or on different machines. The stage that is loaded first passes its
`TokenizerInfo` or `ModelInfo` to the other. Heavy imports are inside the methods, so that a process pays only for the
stage that it loads.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from umekomi_server.model.devices import auto_devices, device_class
from umekomi_server.model.devices.pace import Pace
from umekomi_server.outputs import OUTPUTS, planner
from umekomi_server.settings import ModelSettings
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.fingerprint import fingerprint
from umekomi_server.spec.model_spec import ModelFormat, read_spec
from umekomi_server.spec.tokens import as_array
from umekomi_shared.errors import InputError, SetupError
from umekomi_shared.options import Options

if TYPE_CHECKING:
    from umekomi_server.model.engine import Engine
    from umekomi_server.model.model import Model
    from umekomi_server.text.tokenizer import Tokenizer

# Where a kind of output is not just the client's method of the same name.
_CLIENT_METHODS = {"encode": ["encode", "stream", "similarity"], "encode_with_tokens": [], "token_offsets": []}


class Stage(enum.IntEnum):
    TOKENIZER = 0
    MODEL = 1


class TokenizerInfo(NamedTuple):
    digest: bytes
    segmenter: str
    normalization: str
    word_form: str
    vocabulary_size: int
    sample: bytes  # the tokens of a few texts, on which the model checks its fast paths
    packed_names: bytes = b""  # of the tokens, in msgpack, for a model of sparse vectors


class ModelInfo(NamedTuple):
    digest: bytes
    device: str
    precision: str  # as `status` shows it
    pace: Pace
    skips_layers: bool  # whether it stops after the highest layer that is asked for
    # Word vectors bring their own vocabulary. It stays in msgpack, so that the front process can pass it on unread.
    packed_words: bytes = b""


class LoadedPipeline(NamedTuple):
    tokenizer: Tokenizer
    tokenizer_info: TokenizerInfo
    engine: Engine
    model_info: ModelInfo


class Pipeline:
    def __init__(self, settings: ModelSettings, path: str | None = None) -> None:
        """Find the model and read its configuration. A worker passes the `path` that the front process has found."""
        self.settings = settings
        self.files = ModelFiles(settings.model, path) if path else ModelFiles.find(settings.model, settings.revision)
        self.spec = read_spec(self.files, settings)
        self.plan_of = planner(self.spec)
        self.is_transformer = self.spec.format is ModelFormat.TRANSFORMER
        self.is_table = self.spec.format in (ModelFormat.WORD2VEC, ModelFormat.STATIC)  # of vectors

    @property
    def first_stage(self) -> Stage:
        """The stage that must be loaded first, because the other needs its info."""
        return Stage.MODEL if self.spec.format is ModelFormat.WORD2VEC else Stage.TOKENIZER

    def choose_devices(self, available: Sequence[str]) -> list[str]:
        """`available` is what `auto` stands for on the machine. A table of vectors always stays on the CPU."""
        if self.is_table:
            return ["cpu"]
        return list(available) if self.settings.device == "auto" else self.settings.device.split(",")

    def load_tokenizer(self, model_info: ModelInfo | None = None) -> tuple[Tokenizer, TokenizerInfo]:
        from umekomi_server.text.scheme import read_scheme, with_word_form, word_vector_scheme
        from umekomi_server.text.tokenizer import Tokenizer

        if self.first_stage is Stage.TOKENIZER:
            scheme = read_scheme(self.files, self.spec, self.settings.segmenter)
        else:
            assert model_info
            scheme = word_vector_scheme(self.files, msgpack.unpackb(model_info.packed_words), self.settings.segmenter)
        tokenizer = Tokenizer(with_word_form(scheme, self.files, self.settings), self.spec, self.settings)
        info = TokenizerInfo(
            tokenizer.digest,
            tokenizer.segmenter,
            tokenizer.normalization,
            tokenizer.word_form,
            tokenizer.vocabulary_size,
            tokenizer.sample,
        )
        if self.spec.sparse_width:
            info = info._replace(packed_names=msgpack.packb(tokenizer.names_of(list(range(info.vocabulary_size)))))
        return tokenizer, info

    def load_engine(self, device: str, tokenizer_info: TokenizerInfo | None = None) -> tuple[Engine, ModelInfo]:
        from umekomi_server.model.encoder import PackedEncoder
        from umekomi_server.model.engine import Engine

        if self.is_transformer:
            assert tokenizer_info
            model, packed_words = self._load_transformer(device, tokenizer_info), b""
        elif (asked := self.settings.precision) not in ("auto", "float32"):
            raise SetupError(f"--precision {asked} is for transformers; {self.files.name} stays in float32")
        else:
            model, packed_words = self._load_other_model(device, tokenizer_info)
        precision = f"{model.encoder.precision.value} ({model.encoder.library})"
        pace, skips_layers = model.device.pace, isinstance(model.encoder, PackedEncoder)
        info = ModelInfo(model.digest, str(model.device.torch_device), precision, pace, skips_layers, packed_words)
        return Engine(model), info

    def load_both(self) -> LoadedPipeline:
        """Load both stages in this process, on one device."""
        device = self.choose_devices(auto_devices() if self.settings.device == "auto" else [])[0]
        if self.first_stage is Stage.MODEL:
            engine, model_info = self.load_engine(device)
            return LoadedPipeline(*self.load_tokenizer(model_info), engine, model_info._replace(packed_words=b""))
        tokenizer, tokenizer_info = self.load_tokenizer()
        try:
            return LoadedPipeline(tokenizer, tokenizer_info, *self.load_engine(device, tokenizer_info))
        except BaseException:
            tokenizer.close()
            raise

    def fingerprint(self, tokenizer_info: TokenizerInfo, model_info: ModelInfo) -> str:
        return fingerprint(self.spec, tokenizer_info.digest, model_info.digest)

    @cached_property
    def methods(self) -> list[str]:
        """Those of a client's methods that this model can answer."""
        found = []
        for method in OUTPUTS:
            with contextlib.suppress(InputError):
                self.plan_of(Options(method).packed)
                found += _CLIENT_METHODS.get(method, [method])
        return found

    def describe(self, tokenizer_info: TokenizerInfo | None) -> dict[str, Any]:
        """The part of `status` that is about the model."""
        spec = self.spec
        return {
            "model": self.files.name,
            "revision": self.files.commit,
            "format": spec.format.name.lower(),
            "segmenter": tokenizer_info.segmenter if tokenizer_info else "",
            "normalization": tokenizer_info.normalization if tokenizer_info else "",
            "word_form": tokenizer_info.word_form if tokenizer_info else "",
            "layers": spec.num_layers,
            "dimensions": self.plan_of(Options().packed).width,
            "max_seq_len": spec.max_length,
            "pooling_layer": list(spec.layers),
            "layer_weights": spec.layer_weights and list(spec.layer_weights),
            "pooling_strategy": spec.strategy,
            "normalize": spec.normalize,
            "prompts": dict(spec.prompts),
            "default_prompt": spec.default_prompt,
            "labels": list(spec.labels),
            "methods": self.methods,
        }

    def _load_transformer(self, device: str, tokenizer_info: TokenizerInfo) -> Model:
        from umekomi_server.model.checkpoint import CheckpointModel

        entries = tokenizer_info.vocabulary_size
        if entries > (rows := self.files.config.get("vocab_size", entries)):
            raise SetupError(
                f"the vocabulary of {self.files.name} has {entries} entries, but its weights only {rows}; "
                "check that its tokenizer's files are of the same model"
            )
        sample = as_array(tokenizer_info.sample)
        model = CheckpointModel(self.files, self.spec, self.settings, device_class(device)(device), sample, entries)
        if self.spec.sparse_width:  # A table may have more rows than the vocabulary has entries.
            model.token_names = msgpack.unpackb(tokenizer_info.packed_names) + [""] * (rows - entries)
        return model

    def _load_other_model(self, device: str, tokenizer_info: TokenizerInfo | None) -> tuple[Model, bytes]:
        """Also return any `packed_words`."""
        from umekomi_server.model.model import Model

        if self.spec.format is ModelFormat.ELMO:
            from umekomi_server.model.elmo import ElmoEncoder

            chosen = device_class(device)(device)
            return Model(chosen, elmo := ElmoEncoder(self.files, chosen.torch_device), elmo.digest), b""
        on_cpu = device_class("cpu")("cpu")
        if self.spec.format is ModelFormat.STATIC:
            from umekomi_server.model.static_embedding import StaticEncoder

            assert tokenizer_info
            table = StaticEncoder(self.files, self.spec, tokenizer_info.vocabulary_size)
            return Model(on_cpu, table, table.digest), b""
        from umekomi_server.model.word_vectors import WordVectorEncoder

        encoder = WordVectorEncoder(self.files)
        return Model(on_cpu, encoder, encoder.digest()), msgpack.packb(encoder.words)
