"""What a model's small files say of it: its shape, its length, and the pooling that its authors meant."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from umekomi_server.families import RECORD, family_of
from umekomi_server.settings import CHOOSE_A_SEGMENTER, ModelSettings
from umekomi_server.source import Source
from umekomi_shared.errors import InputError, SetupError
from umekomi_shared.options import Options

# Their positions count on from the padding id.
ROBERTAS = (
    "roberta xlm-roberta xlm-roberta-xl roberta-prelayernorm camembert data2vec-text ibert longformer luke mpnet xmod"
).split()
_POOLING_MODES = {
    "mean": "REDUCE_MEAN",
    "max": "REDUCE_MAX",
    "cls": "CLS_TOKEN",
    "lasttoken": "SEP_TOKEN",
}


@dataclass(frozen=True)
class Card:
    depth: int
    width: int
    max_length: int
    layers: tuple[int, ...] = (-2,)
    strategy: str = "REDUCE_MEAN"
    dense: tuple[str, ...] = ()  # the folders of the dense layers that follow the default pooling
    dense_width: int | None = None
    normalize: bool = False
    dimensions: int | None = None
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str = ""
    pool_prompt: bool = True
    lower_case: bool = False
    labels: tuple[str, ...] = ()
    scoring: str = ""  # softmax, sigmoid or regression, where there is a head
    is_static: bool = False


def read_card(source: Source, settings: ModelSettings) -> Card:
    try:
        card = _word2vec_card(source) if source.is_word2vec else _transformer_card(source, settings.max_seq_len)
    except (KeyError, TypeError) as error:
        raise SetupError(f"the configuration of {source.name} lacks or misstates {error}") from error
    if card.is_static and settings.segmenter == "auto":
        raise SetupError(f"a word2vec file doesn't say how its words were cut; {CHOOSE_A_SEGMENTER}")
    try:
        given = {"pooling_layer": settings.pooling_layer, "pooling_strategy": settings.pooling_strategy}
        return with_pooling(card, Options.checked("encode", given))
    except InputError as error:
        raise SetupError(error.reason) from None


def with_pooling(card: Card, options: Options) -> Card:
    """Choosing a layer or a strategy bypasses the modules that follow a model's own pooling."""
    if options.pooling_layer or options.pooling_strategy:
        layers, strategy = options.pooling_layer or card.layers, options.pooling_strategy or card.strategy
        card = replace(card, layers=layers, strategy=strategy)
        card = replace(card, dense=(), dense_width=None, normalize=False, dimensions=None)
    for layer in card.layers:
        if not -card.depth <= layer < card.depth:
            raise InputError(f"pooling_layer is {layer}; this model's layers are {-card.depth} to {card.depth - 1}")
    is_last = [layer % card.depth for layer in options.pooling_layer or (-1,)] == [card.depth - 1]
    if card.strategy == "CLS_POOLED" and (options.layer_weights or not is_last):
        raise InputError(
            "CLS_POOLED is the pooler's output, which reads the last layer alone; "
            "leave out pooling_layer and layer_weights, or use CLS_TOKEN"
        )
    return card


def _word2vec_card(source: Source) -> Card:
    from smart_open import open as open_compressed

    try:
        with open_compressed(source.path, "rb") as stream:
            _, width = map(int, stream.readline(100).split())
    except (ValueError, OSError, EOFError):
        raise SetupError(
            f"{source.name} is not a word2vec file, whose first line is the number of words and their width; "
            "for a transformer name its folder, and for fastText its .vec file"
        ) from None
    return Card(depth=1, width=width, max_length=2048, layers=(-1,), is_static=True)


def _transformer_card(source: Source, asked_length: int | None) -> Card:
    config, family = source.config, family_of(source)
    if "auto_map" in config:
        raise SetupError(f"{source.name} needs code of its own (auto_map in config.json), and umekomi runs none")
    if config.get("is_encoder_decoder") or config.get("is_decoder"):
        raise SetupError(f"{source.name} is not an encoder")
    depth = config.get("n_layers") or config["num_hidden_layers"]
    positions = config["max_position_embeddings"]
    if config["model_type"] in ROBERTAS:
        positions -= config.get("pad_token_id", 1) + 1
    if asked_length and asked_length > positions:
        raise SetupError(f"--max-seq-len is {asked_length}, but this model has only {positions} positions")
    card = Card(
        depth, config.get("dim") or config["hidden_size"], family.max_length or positions, prompts=family.prompts
    )
    if family.mean_of_last_layer or depth == 1:
        card = replace(card, layers=(-1,))
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        card = _with_head(card, config)
    elif source.has("modules.json"):
        card = _with_modules(card, source)
    card = replace(card, lower_case=source.json(RECORD).get("lower_case", card.lower_case))
    return replace(card, max_length=asked_length or min(card.max_length, positions))


def _with_head(card: Card, config: dict[str, Any]) -> Card:
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    labels = tuple(str(names[str(n)]) for n in range(len(names)))
    problems = {"regression": "regression", "multi_label_classification": "sigmoid"}
    scoring = problems.get(config.get("problem_type") or "", "regression" if len(labels) == 1 else "softmax")
    return replace(card, labels=labels, scoring=scoring)


def _with_modules(card: Card, source: Source) -> Card:
    """A sentence-transformers model: Transformer, Pooling, any Dense layers, and perhaps Normalize."""
    modules = source.json("modules.json")
    kinds = [_kind(module["type"]) for module in modules]
    dense = [module["path"] for module, kind in zip(modules, kinds) if kind == "Dense"]
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (expected, [*expected, "Normalize"]):
        raise SetupError(
            f"{source.name} has the modules {', '.join(kinds)}; umekomi supports Transformer, Pooling, "
            "any Dense layers and Normalize, in that order"
        )
    pooling = source.json(f"{modules[1]['path']}/config.json")
    encoder = source.json(source.encoder_folder + "sentence_bert_config.json")
    own = source.json("config_sentence_transformers.json")
    prompts = dict(card.prompts) | {name: text for name, text in (own.get("prompts") or {}).items() if text}
    prompts = dict.fromkeys(own.get("prompts") or (), "") | prompts
    length = encoder.get("max_seq_length") or source.tokenizer_config.get("model_max_length") or card.max_length
    return replace(
        card,
        max_length=int(length),
        layers=(-1,),
        strategy=_strategy(pooling, source),
        dense=tuple(dense),
        dense_width=source.json(f"{dense[-1]}/config.json")["out_features"] if dense else None,
        normalize="Normalize" in kinds,
        dimensions=own.get("truncate_dim"),
        prompts=tuple(prompts.items()),
        default_prompt=prompts[own["default_prompt_name"]] if own.get("default_prompt_name") else "",
        pool_prompt=pooling.get("include_prompt", True),
        lower_case=bool(encoder.get("do_lower_case")),
    )


def _kind(module_type: str) -> str:
    return module_type.rpartition(".")[2] if module_type.startswith("sentence_transformers.") else module_type


def _strategy(pooling: dict[str, Any], source: Source) -> str:
    flagged = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if "_mode_" in name and on]
    modes = pooling.get("pooling_mode") or [name.removesuffix("_tokens").removesuffix("_token") for name in flagged]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLING_MODES:
        supported = ", ".join(_POOLING_MODES)
        raise SetupError(f"{source.name} pools by {mode or 'no stated mode'}; umekomi supports one of {supported}")
    return _POOLING_MODES[mode]
