"""What a model's configuration files say of it: its shape, its length, and the pooling that its authors meant."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, replace
from typing import Any

from umekomi_server.settings import CHOOSE_A_SEGMENTER, ModelSettings
from umekomi_server.spec.config_keys import DECODERS, ROBERTAS, is_causal
from umekomi_server.spec.families import TRAINING_RECORD, Family, family_of, is_named_splade
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.sentence_folder import (
    is_sparse_folder,
    is_static_folder,
    read_modules,
    read_static_modules,
    stated_length,
)
from umekomi_shared.errors import InputError, SetupError
from umekomi_shared.options import Options

# A decoder may have 32,768 positions or more. One such window would take gigabytes, and on a CPU a quarter of an hour.
_LONGEST_DECODER_WINDOW = 8192
_STATIC_WINDOW = 8192  # The mean of a long text is the same in windows, and takes less memory.
_SPLADE_TYPES = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert")


class Head(enum.IntEnum):
    """An encoder's outputs beside its layers. A head gives a row for each window, and a layer one for each token.

    The values are negative, so that heads and layer numbers can be keys of the same dict.
    """

    POOLER = -1
    CLASSIFIER = -2


class ModelFormat(enum.Enum):
    TRANSFORMER = enum.auto()  # as transformers or sentence-transformers saves it
    STATIC = enum.auto()  # sentence-transformers' StaticEmbedding: a vector for each subword
    WORD2VEC = enum.auto()
    ELMO = enum.auto()  # as AllenNLP reads it


class Scoring(enum.Enum):
    """How a classifier's logits become scores. The values go into the fingerprint."""

    NONE = ""  # The model has no classifier.
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    REGRESSION = "regression"


@dataclass(frozen=True)
class ModelSpec:
    num_layers: int
    hidden_size: int
    max_length: int  # of a window, in tokens
    format: ModelFormat = ModelFormat.TRANSFORMER
    is_decoder: bool = False
    first_position: int = 0  # the row of the table of positions that a window begins with
    has_special_tokens: bool = True  # whether [CLS] and [SEP] have vectors
    has_unknown_token: bool = True  # If not, a word outside the vocabulary is left out of the pooling.
    # The default pooling, and the steps that follow it.
    layers: tuple[int, ...] = (-2,)
    layer_weights: tuple[float, ...] | None = None  # Without them, several layers are concatenated.
    strategy: str = "REDUCE_MEAN"
    dense: tuple[str, ...] = ()  # the folder of each dense layer
    dense_width: int | None = None
    normalize: bool = False
    dimensions: int | None = None
    # How a text is read.
    prompts: tuple[tuple[str, str], ...] = ()  # the name and the text of each
    default_prompt: str = ""
    pool_prompt: bool = True
    lower_case: bool = False
    # The classifier, if there is one.
    labels: tuple[str, ...] = ()
    scoring: Scoring = Scoring.NONE
    tags: tuple[str, ...] = ()  # the labels of a token classifier
    sparse_width: int = 0  # For a SPLADE model, the size of its vocabulary.

    @property
    def reads_raw_text(self) -> bool:
        """Whether it is known to need no segmenter, whatever its vocabulary looks like."""
        return self.is_decoder or self.format is ModelFormat.STATIC


def read_spec(files: ModelFiles, settings: ModelSettings) -> ModelSpec:
    try:
        if files.is_word2vec:
            spec = _word2vec_spec(files, settings)
        elif files.elmo_options:
            spec = _elmo_spec(files, settings)
        elif is_static_folder(files):
            spec = _static_spec(files, settings)
        else:
            spec = _transformer_spec(files, settings.max_seq_len)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise SetupError(
            f"the configuration of {files.name} lacks or misstates {error}; "
            "umekomi runs BERT-like encoders, with their files as transformers saves them"
        ) from error
    try:
        given = {"pooling_layer": settings.pooling_layer, "pooling_strategy": settings.pooling_strategy}
        return with_pooling(spec, Options.checked("encode", given))
    except InputError as error:
        raise SetupError(error.reason) from None


def with_pooling(spec: ModelSpec, options: Options) -> ModelSpec:
    """The spec under a chosen layer or strategy. Either choice turns off the steps that follow the default pooling."""
    if options.pooling_layer or options.pooling_strategy:
        layers, strategy = options.pooling_layer or spec.layers, options.pooling_strategy or spec.strategy
        weights = options.layer_weights if options.pooling_layer else spec.layer_weights
        spec = replace(spec, layers=layers, layer_weights=weights, strategy=strategy)
        spec = replace(spec, dense=(), dense_width=None, normalize=False, dimensions=None)
    for layer in spec.layers:
        if not -spec.num_layers <= layer < spec.num_layers:
            raise InputError(
                f"pooling_layer is {layer}; this model's layers are {-spec.num_layers} to {spec.num_layers - 1}"
            )
    is_last = [layer % spec.num_layers for layer in options.pooling_layer or (-1,)] == [spec.num_layers - 1]
    if spec.strategy == "CLS_POOLED" and (options.layer_weights or not is_last):
        raise InputError(
            "CLS_POOLED is the pooler's output, which reads the last layer alone; "
            "leave out pooling_layer and layer_weights, or use CLS_TOKEN"
        )
    return spec


def _word2vec_spec(files: ModelFiles, settings: ModelSettings) -> ModelSpec:
    from smart_open import open as open_compressed

    try:
        with open_compressed(files.path, "rb") as stream:
            _, width = map(int, stream.readline(100).split())
    except (ValueError, OSError, EOFError):
        raise SetupError(
            f"{files.name} is not a word2vec file, whose first line is the number of words and their width; "
            "for a transformer name its folder, and for fastText its .vec file"
        ) from None
    if settings.segmenter == "auto" and not family_of(files).segmenter:
        raise SetupError(
            f"{files.name} is a word2vec file, which doesn't say how its words were cut; {CHOOSE_A_SEGMENTER}"
        )
    spec = ModelSpec(num_layers=1, hidden_size=width, max_length=2048, format=ModelFormat.WORD2VEC, layers=(-1,))
    return replace(spec, has_special_tokens=False, has_unknown_token=False)


def _elmo_spec(files: ModelFiles, settings: ModelSettings) -> ModelSpec:
    options = files.json(files.elmo_options)
    count, width = 1 + options["lstm"]["n_layers"], 2 * options["lstm"]["projection_dim"]
    if settings.segmenter == "auto":
        raise SetupError(
            f"{files.name} is an ELMo, which doesn't say how its words were cut; {CHOOSE_A_SEGMENTER}. "
            "If it was trained on lemmas, pass --word-form lemma too"
        )
    spec = ModelSpec(count, width, settings.max_seq_len or 1024, ModelFormat.ELMO, has_special_tokens=False)
    return replace(spec, layers=tuple(range(count)), layer_weights=(1 / count,) * count)


def _static_spec(files: ModelFiles, settings: ModelSettings) -> ModelSpec:
    normalize, library_config = read_static_modules(files), files.json("config_sentence_transformers.json")
    files.fetch_weights(settings.revision, [files.encoder_folder])  # Only they show its width.
    table = f"{files.encoder_folder}model.safetensors"
    if not files.has(table) and files.has(f"{files.encoder_folder}pytorch_model.bin"):
        raise SetupError(f"{files.name} has its table in an older format; load it in sentence-transformers and save it")
    with files.open(f"{files.encoder_folder}tokenizer.json") as stream:  # Any length comes before the vocabulary.
        stated = re.search(rb'"truncation":\s*{[^}]*"max_length":\s*(\d+)', stream.read(4096))
    length = settings.max_seq_len or (min(int(stated[1]), _STATIC_WINDOW) if stated else _STATIC_WINDOW)
    width = files.last_dimension(table)
    spec = ModelSpec(1, width, length, ModelFormat.STATIC, has_special_tokens=False, layers=(-1,))
    spec = replace(spec, normalize=normalize, dimensions=library_config.get("truncate_dim"))
    return _with_prompts(spec, library_config, Family(), has_head=False)


def _transformer_spec(files: ModelFiles, asked_length: int | None) -> ModelSpec:
    is_sentence_folder = files.has("modules.json")
    modules = read_modules(files) if is_sentence_folder else None
    config, family = files.config, family_of(files)
    _refuse_other_models(files)
    if not (is_sentence_folder or files.has_head or family.mean_of_last_layer) and (
        files.sentence_config or files.has("1_Pooling/config.json")
    ):
        raise SetupError(
            f"{files.name} is part of a sentence-transformers model, without the modules.json that says how it pools; "
            "copy or download the whole model, and name the folder that holds that file"
        )
    num_layers = config.get("n_layers") or config["num_hidden_layers"]
    reserved = config.get("pad_token_id", 1) + 1 if config["model_type"] in ROBERTAS and not family.is_rinna else 0
    positions = config["max_position_embeddings"] - reserved
    if asked_length and asked_length > positions:
        raise SetupError(f"--max-seq-len is {asked_length}, but {files.name} has only {positions} positions")
    # sentence-transformers cuts at the tokenizer's length, and keeps a cross-encoder's own length there.
    of_tokenizer = files.tokenizer_config.get("model_max_length")
    lengths = [family.max_length, of_tokenizer if files.has_head else None]
    lengths = [stated_length(files), of_tokenizer, family.max_length] if is_sentence_folder else lengths
    length = int(min(next(filter(None, lengths), positions), positions))
    if (is_decoder := config["model_type"] in DECODERS) and not stated_length(files):
        length = min(length, _LONGEST_DECODER_WINDOW)
    spec = ModelSpec(num_layers, config.get("dim") or config["hidden_size"], asked_length or length)
    spec = replace(spec, is_decoder=is_decoder, first_position=reserved)
    if is_decoder:  # Only the last token has read the whole text.
        spec = replace(spec, layers=(-1,), strategy="SEP_TOKEN" if is_causal(config) else "REDUCE_MEAN")
    if modules or family.mean_of_last_layer or num_layers == 1:
        spec = replace(spec, layers=(-1,), **(modules._asdict() if modules else {}))
    library_config = files.json("config_sentence_transformers.json") if is_sentence_folder else {}
    spec = _with_prompts(spec, library_config, family, files.has_head)
    if files.has_head:
        spec = _with_head(spec, config)
    elif files.is_saved_as("ForTokenClassification"):
        spec = replace(spec, tags=_labels(config))
    elif is_sparse_folder(files) or (
        is_named_splade(files) and not is_sentence_folder and files.is_saved_as("ForMaskedLM")
    ):
        spec = _with_sparse_vectors(spec, files)
    if is_sentence_folder:
        lower_case = bool(files.sentence_config.get("do_lower_case"))
        spec = replace(spec, dimensions=library_config.get("truncate_dim"), lower_case=lower_case)
    record = files.json(TRAINING_RECORD)
    if pooling := record.get("pooling"):  # of the model that it was trained from
        spec = replace(
            spec, layers=tuple(pooling["layers"]), strategy=pooling["strategy"], normalize=pooling["normalize"]
        )
    return replace(spec, lower_case=record.get("lower_case", spec.lower_case))


def _refuse_other_models(files: ModelFiles) -> None:
    """Refuse the models whose configuration shows that umekomi can't run them. `Weights` refuses others later."""
    config = files.config
    classes = " ".join(config.get("architectures") or ())
    is_decoder = any(map(config.get, ("is_encoder_decoder", "is_decoder", "is_causal")))
    # BERT and RoBERTa attend in both directions even under a text-generating head, unless is_decoder says otherwise.
    generates = ("ForCausalLM" in classes or "LMHead" in classes) and config["model_type"] not in ("bert", *ROBERTAS)
    if "auto_map" in config:
        cause = "needs code of its own (auto_map in config.json), and umekomi runs none; choose another model"
    elif config["model_type"] in DECODERS and "Classification" in classes:
        cause = "is a decoder with a classifier's head, and umekomi runs decoders only as embedders"
    elif (is_decoder or generates) and config["model_type"] not in DECODERS:
        cause = f"is not an encoder; choose a BERT-like model, or a decoder of the type {', '.join(DECODERS)}"
    elif "colbert" in classes.lower():
        cause = "is a ColBERT model, whose vectors pass through a layer that umekomi doesn't run; choose another model"
    elif config.get("quantization_config"):
        cause = "is quantized; serve the model that it was made from, with --precision int8 if need be"
    elif files.has(files.encoder_folder + "adapter_config.json"):
        cause = "has a PEFT adapter, which umekomi doesn't run; merge it with merge_and_unload(), and save that anew"
    else:
        return
    raise SetupError(f"{files.name} {cause}")


def _with_prompts(spec: ModelSpec, library_config: dict[str, Any], family: Family, has_head: bool) -> ModelSpec:
    """Add the prompts that the folder states, and those of its family that it lacks."""
    stated = library_config.get("prompts") or {}
    if set(filter(None, stated.values())) - {prompt for _, prompt in family.prompts}:
        family = Family()  # It was trained further, with prompts of its own.
    prompts = dict.fromkeys(stated, "") | dict(family.prompts) | {name: text for name, text in stated.items() if text}
    # A classifier gets no default from its family, as it may have been trained without that prompt.
    default = library_config.get("default_prompt_name") or (None if has_head else family.default_prompt_name)
    return replace(spec, prompts=tuple(prompts.items()), default_prompt=prompts[default] if default else "")


def _with_sparse_vectors(spec: ModelSpec, files: ModelFiles) -> ModelSpec:
    if files.config["model_type"] in _SPLADE_TYPES and files.config.get("hidden_act", "gelu") == "gelu":
        return replace(spec, sparse_width=files.config["vocab_size"])
    if is_sparse_folder(files):
        raise SetupError(
            f"umekomi runs SPLADE only on {', '.join(_SPLADE_TYPES)} with GELU, and {files.name} is not that"
        )
    return spec


def _labels(config: dict[str, Any]) -> tuple[str, ...]:
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    return tuple(str(names[str(n)]) for n in range(len(names)))


def _with_head(spec: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    labels = _labels(config)
    problems = {"regression": Scoring.REGRESSION, "multi_label_classification": Scoring.SIGMOID}
    scoring = problems.get(
        config.get("problem_type") or "", Scoring.REGRESSION if len(labels) == 1 else Scoring.SOFTMAX
    )
    return replace(spec, labels=labels, scoring=scoring)
