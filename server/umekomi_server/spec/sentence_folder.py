"""What a sentence-transformers folder asks for. A key that is neither followed nor harmless is refused."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from umekomi_server.spec.config_keys import is_harmless
from umekomi_server.spec.files import Source
from umekomi_shared.errors import SetupError

_POOLING_MODES = {"mean": "REDUCE_MEAN", "max": "REDUCE_MAX", "cls": "CLS_TOKEN", "lasttoken": "SEP_TOKEN"}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_ELSEWHERE = "run this model with sentence-transformers"


class _Any:
    def __contains__(self, _: object) -> bool:
        return True


def _any_value(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), _Any())


# For each file or part of one: its known keys, and the values of each that umekomi follows or that change nothing.
_LOADING = _any_value("trust_remote_code cache_dir revision subfolder token local_files_only")
_WIRING = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_MODEL = _any_value("__version__ requirements prompts default_prompt_name similarity_fn_name truncate_dim")
_MODEL |= _any_value("activation_fn keep_in_fp32_modules") | {"model_type": ("SentenceTransformer", "CrossEncoder")}
_TRANSFORMER = _any_value("max_seq_length do_lower_case unpad_inputs backend")
_TRANSFORMER |= _any_value("model_kwargs processor_kwargs config_kwargs processing_kwargs")
_WEIGHTS = _LOADING | _any_value("dtype torch_dtype attn_implementation add_pooling_layer device_map")
_WEIGHTS |= _any_value("low_cpu_mem_usage use_safetensors reference_compile")
_TOKENIZER = _LOADING | _any_value("model_max_length use_fast padding_side") | {"truncation_side": ("right",)}
_CALL = _any_value("max_length padding padding_side pad_to_multiple_of return_tensors")
_CALL |= {"truncation": (True, "longest_first"), "add_special_tokens": (True,), "return_attention_mask": (True,)}
_CONFIG = _LOADING | _any_value("layer_norm_eps norm_eps hidden_act num_hidden_layers")
_POOLING = _any_value("embedding_dimension word_embedding_dimension include_prompt pooling_mode")
_DENSE = _WIRING | _any_value("in_features out_features bias activation_function") | {"use_residual": (False,)}


class Modules(NamedTuple):
    """The fields of a `Card` that the modules after the transformer decide."""

    strategy: str
    pool_prompt: bool
    dense: tuple[str, ...]
    dense_width: int | None
    normalize: bool


def read_modules(source: Source) -> Modules | None:
    """Transformer, Pooling, any Dense layers, and perhaps Normalize. None for a cross-encoder, which has only one."""
    modules = source.json("modules.json")
    kinds = [_kind(module["type"]) for module in modules]
    dense = [module["path"] for module, kind in zip(modules, kinds) if kind == "Dense"]
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    is_cross_encoder = kinds == expected[:1] and source.has_head
    if kinds not in (expected, [*expected, "Normalize"]) and not is_cross_encoder:
        raise SetupError(
            f"{source.name} has the modules {', '.join(kinds)}, and umekomi runs only Transformer, Pooling, "
            f"any Dense layers and Normalize, in that order; {_ELSEWHERE}"
        )
    _check(source, "config_sentence_transformers.json", source.json("config_sentence_transformers.json"), _MODEL)
    _check_transformer(source, is_cross_encoder)
    if is_cross_encoder:
        return None
    pooling = _module_config(source, modules[1]["path"])
    flags = {name: _Any() for name in pooling if name.startswith("pooling_mode_")}
    _check(source, modules[1]["path"], pooling, _POOLING | flags)
    for folder in dense:
        _check(source, folder, _module_config(source, folder), _DENSE)
        dense_activation(source, folder)
    if kinds[-1] == "Normalize" and (folder := modules[-1]["path"]):
        _check(source, folder, source.json(f"{folder}/config.json"), _WIRING)
    width = _module_config(source, dense[-1])["out_features"] if dense else None
    pools_prompt = pooling.get("include_prompt", True)
    return Modules(_strategy(pooling, source), pools_prompt, tuple(dense), width, "Normalize" in kinds)


def stated_length(source: Source) -> Any:
    """The first of the places where sentence-transformers looks for it, or None."""
    config = source.sentence_config
    in_tokenizer = (config.get("processor_kwargs") or {}).get("model_max_length")
    return _call(config).get("max_length") or in_tokenizer or config.get("max_seq_length")


def dense_activation(source: Source, folder: str) -> str:
    """The name of its class in torch.nn."""
    path = _module_config(source, folder).get("activation_function", "torch.nn.modules.activation.Tanh")
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise SetupError(f"{folder} of {source.name} has the activation {path}, which umekomi lacks; {_ELSEWHERE}")
    return name


def _check_transformer(source: Source, is_cross_encoder: bool) -> None:
    config, where = source.sentence_config, "its Transformer module"
    task, output, name = (
        ("sequence-classification", "logits", "scores")
        if is_cross_encoder
        else ("feature-extraction", "last_hidden_state", "token_embeddings")
    )
    text_alone = {"text": {"method": "forward", "method_output_name": output}}
    wiring = {"transformer_task": (task,), "modality_config": (text_alone,), "module_output_name": (name,)}
    _check(source, where, config, _TRANSFORMER | wiring)
    _check(source, where, config.get("model_kwargs"), _WEIGHTS)
    as_saved = {key: (value,) for key, value in source.tokenizer_config.items()}
    _check(source, where, config.get("processor_kwargs"), as_saved | _TOKENIZER)
    _check(source, where, _call(config), _CALL)
    # `Source.config` takes these in. Any that overrules a key of config.json is known to transformers.
    changes = {key: value for key, value in (config.get("config_kwargs") or {}).items() if not is_harmless(key)}
    _check(source, where, changes, _CONFIG | dict.fromkeys(source.saved_config, _Any()))


def _call(config: dict[str, Any]) -> dict[str, Any]:
    """What each call of the tokenizer is given."""
    groups = config.get("processing_kwargs") or {}
    return (groups.get("text") or {}) | (groups.get("common") or {})


def _check(source: Source, where: str, settings: dict[str, Any] | None, known: Mapping[str, Any]) -> None:
    for key, value in (settings or {}).items():
        if value is not None and value not in known.get(key, ()):
            raise SetupError(
                f"{source.name} sets {key} to {repr(value)[:80]} in {where}. That could change its vectors, and "
                f"umekomi doesn't follow it; remove the key if you know that it doesn't, or {_ELSEWHERE}"
            )


def _module_config(source: Source, folder: str) -> dict[str, Any]:
    if not source.has(file := f"{folder}/config.json"):
        raise SetupError(
            f"{source.name} lists the module {folder} in modules.json, but has no {file}; "
            "copy or download the whole model, with its subfolders"
        )
    return source.json(file)


def _kind(module_type: str) -> str:
    return module_type.rpartition(".")[2] if module_type.startswith("sentence_transformers.") else module_type


def _strategy(pooling: dict[str, Any], source: Source) -> str:
    flagged = [re.sub("^pooling_mode_|_tokens?$", "", name) for name, on in pooling.items() if "_mode_" in name and on]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLING_MODES:
        raise SetupError(
            f"{source.name} pools by {mode}, and umekomi only by one of {', '.join(_POOLING_MODES)}; {_ELSEWHERE}"
        )
    return _POOLING_MODES[mode]
