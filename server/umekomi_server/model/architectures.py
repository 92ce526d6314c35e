"""The packed encoders' forward passes, each written once over `Ops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from umekomi_server.model.batch import Inputs
from umekomi_server.model.devices.ops import Linear, Ops
from umekomi_server.model.weights import Weights
from umekomi_server.spec.config_keys import ROBERTAS
from umekomi_server.spec.model_spec import ModelSpec

BERTS = ("bert", "roberta", "xlm-roberta")
# From the layer below, to this layer's output, written into the third argument where there is one.
Layer = Callable[[Tensor, Inputs, "Tensor | None"], Tensor]


class Architecture:
    embed: Callable[[Inputs, Tensor | None], Tensor]
    layers: list[Layer]
    stream: torch.dtype
    # The heads read one row for each window: its first token, or with `head_reads_mean` its mean.
    pooler: Linear | None = None
    classifier: Linear | None = None
    head_reads_mean = False

    def __init__(self, config: dict[str, Any], spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        raise NotImplementedError


class Bert(Architecture):
    """BERT, RoBERTa and XLM-RoBERTa, which differ in where positions begin and in the names of their heads."""

    def __init__(self, config: dict[str, Any], spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        width, inner, heads = spec.hidden_size, config["intermediate_size"], config["num_attention_heads"]
        eps, is_roberta = config.get("layer_norm_eps", 1e-12), config["model_type"] in ROBERTAS
        self.stream = ops.stream

        def table(name: str, rows: int) -> Tensor:
            return weights.take(f"embeddings.{name}_embeddings.weight", rows, width)

        words = ops.keep(table("word", config["vocab_size"]), ops.lookup)
        positions = table("position", config["max_position_embeddings"]).float()
        positions = positions[config.get("pad_token_id", 1) + 1 if is_roberta else 0 :]
        segments = table("token_type", config.get("type_vocab_size", 2)).float()
        # Row 2 * position + segment holds the sum of those two embeddings.
        places = torch.stack([positions + segments[0], positions + segments[:2][-1]], 1)
        places = ops.keep(places.flatten(0, 1), ops.stream)
        first_norm = ops.add_norm(*weights.pair("embeddings.LayerNorm", width), eps)

        def embed(inputs: Inputs, out: Tensor | None) -> Tensor:
            place = places.index_select(0, inputs.segments.add(inputs.positions, alpha=2))
            return first_norm(words.index_select(0, inputs.ids).to(ops.stream), place, out)

        def layer(name: str) -> Layer:
            parts = [weights.pair(f"{name}.attention.self.{part}", width, width) for part in ("query", "key", "value")]
            matrices, (query_bias, key_bias, value_bias) = zip(*parts)
            # The keys' bias adds the same to all of a query's scores, so it changes nothing but their rounding.
            qkv = ops.linear(torch.cat(matrices), torch.cat([query_bias, torch.zeros_like(key_bias), value_bias]))
            project = ops.linear(*weights.pair(f"{name}.attention.output.dense", width, width))
            attention_norm = ops.add_norm(*weights.pair(f"{name}.attention.output.LayerNorm", width), eps)
            expand = ops.linear(*weights.pair(f"{name}.intermediate.dense", inner, width), gelu=True)
            contract = ops.linear(*weights.pair(f"{name}.output.dense", width, inner))
            output_norm = ops.add_norm(*weights.pair(f"{name}.output.LayerNorm", width), eps)

            def forward(x: Tensor, inputs: Inputs, out: Tensor | None) -> Tensor:
                x = attention_norm(project(ops.attention(qkv(x), inputs, heads)), x)
                return output_norm(contract(expand(x)), x, out)

            return forward

        def dense_tanh(name: str) -> Linear:
            dense = Ops(ops.device).linear(*weights.pair(name, width, width))
            return lambda x: dense(x).tanh()

        self.embed, self.layers = embed, [layer(f"encoder.layer.{n}") for n in range(spec.num_layers)]
        if "pooler.dense.weight" in weights:
            self.pooler = dense_tanh("pooler.dense")
        if spec.labels:
            hidden = dense_tanh("classifier.dense" if is_roberta else "pooler.dense")
            last = "classifier.out_proj" if is_roberta else "classifier"
            score = Ops(ops.device).linear(*weights.pair(last, len(spec.labels), width))
            self.classifier = lambda x: score(hidden(x))


class ModernBert(Architecture):
    """Norms come before each block, positions are rotary, and most layers see only nearby tokens."""

    stream = torch.float32  # With no norm on it, the residual stream outgrows float16.

    def __init__(self, config: dict[str, Any], spec: ModelSpec, weights: Weights, ops: Ops) -> None:
        width, inner, heads = spec.hidden_size, config["intermediate_size"], config["num_attention_heads"]
        attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
        every = config.get("global_attn_every_n_layers", 3)
        kinds = config.get("layer_types") or [
            "sliding_attention" if n % every else "full_attention" for n in range(spec.num_layers)
        ]
        turns = {kind: ops.keep(_turns(_theta(config, kind), spec.max_length, width // heads)) for kind in set(kinds)}

        def norm(name: str, build: Callable[[Tensor, Tensor, float], Any] = ops.norm) -> Any:
            return build(*weights.pair(name, width, bias=config.get("norm_bias", False)), config.get("norm_eps", 1e-5))

        words = ops.keep(weights.take("embeddings.tok_embeddings.weight", config["vocab_size"], width), ops.lookup)
        first_norm = norm("embeddings.norm")

        def embed(inputs: Inputs, out: Tensor | None) -> Tensor:
            return _into(out, first_norm(words.index_select(0, inputs.ids)))

        def layer(n: int) -> Layer:
            attention_norm = norm(f"layers.{n}.attn_norm", ops.pre_norm) if n else lambda x: (x, x)
            qkv = ops.linear(*weights.pair(f"layers.{n}.attn.Wqkv", 3 * width, width, bias=attention_bias))
            project = ops.linear(*weights.pair(f"layers.{n}.attn.Wo", width, width, bias=attention_bias))
            mlp_norm = norm(f"layers.{n}.mlp_norm", ops.pre_norm)
            expand = ops.gated_linear(*weights.pair(f"layers.{n}.mlp.Wi", 2 * inner, width, bias=mlp_bias))
            contract = ops.linear(*weights.pair(f"layers.{n}.mlp.Wo", width, inner, bias=mlp_bias))
            final_norm = norm("final_norm") if n == spec.num_layers - 1 else None
            reach = config.get("local_attention", 128) // 2 if kinds[n] == "sliding_attention" else None

            def forward(x: Tensor, inputs: Inputs, out: Tensor | None) -> Tensor:
                x, normed = attention_norm(x)
                turned = ops.rotate(qkv(normed), inputs, heads, turns[kinds[n]])
                x, normed = mlp_norm(x, project(ops.attention(turned, inputs, heads, reach)))
                update = contract(expand(normed))
                return _into(out, final_norm(x + update)) if final_norm else torch.add(x, update, out=out)

            return forward

        self.embed, self.layers = embed, [layer(n) for n in range(spec.num_layers)]
        if spec.labels:
            plain = Ops(ops.device)
            dense = plain.linear(*weights.pair("head.dense", width, width, bias=config.get("classifier_bias", False)))
            head_norm, score = norm("head.norm"), plain.linear(*weights.pair("classifier", len(spec.labels), width))
            self.classifier = lambda x: score(head_norm(F.gelu(dense(x))))
            self.head_reads_mean = config.get("classifier_pooling", "cls") == "mean"


def architecture_of(config: dict[str, Any]) -> type[Architecture] | None:
    """None for an encoder that must run through transformers."""
    kind = config["model_type"]
    activations = {config.get(name, "gelu") for name in ("hidden_act", "hidden_activation", "classifier_activation")}
    if kind in BERTS:
        return Bert if activations == {"gelu"} else None
    ropes = [rope for rope in (config.get("rope_parameters") or {}).values() if isinstance(rope, dict)]
    is_plain_rope = not config.get("rope_scaling") and all(
        rope.get("rope_type", "default") == "default" for rope in ropes
    )
    return ModernBert if kind == "modernbert" and activations == {"gelu"} and is_plain_rope else None


def _theta(config: dict[str, Any], kind: str) -> float:
    if stated := (config.get("rope_parameters") or {}).get(kind):
        return stated["rope_theta"]
    overall = config.get("global_rope_theta", 160_000.0)
    return overall if kind == "full_attention" else config.get("local_rope_theta", 10_000.0) or overall


def _turns(theta: float, length: int, head: int) -> Tensor:
    angles = torch.outer(torch.arange(length).float(), 1.0 / theta ** (torch.arange(0, head, 2).float() / head))
    return torch.stack([angles.cos(), angles.sin()], 1)


def _into(out: Tensor | None, value: Tensor) -> Tensor:
    return value if out is None else out.copy_(value)
