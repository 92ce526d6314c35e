"""Turning what other services' clients send into our own calls.

A field that is not known is passed over. One that would change the result is honoured, or else refused.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from umekomi import InputError, LimitError, Ranked, UmekomiError, methods
from umekomi.calls import Call, as_list
from umekomi_server.gateways.http.choosing import set_input_type
from umekomi_server.gateways.http.endpoint import Body
from umekomi_server.gateways.http.failures import EmptyError, WrongModelError
from umekomi_server.gateways.http.json_writing import FLOATS, Pieces, in_brackets, items_of
from umekomi_server.gateways.job import Job
from umekomi_shared.option_types import COUNT, Boolean
from umekomi_shared.options import options_of
from umekomi_shared.texts import characters

# Fields that we can't honour, with the values at which they change nothing.
_REFUSED: dict[str, list[Any]] = {
    "dtype": ["float32"],
    "embed_dtype": ["float32"],
    "output_dtype": ["float"],
    "embedding_type": ["float"],
    "embedding_types": [["float"]],
    "endianness": ["native", "little"],
    "late_chunking": [False],
    "return_multivector": [False],
    "add_special_tokens": [True],
    "use_activation": [True],
    "activation": [True],
    "function_to_apply": [],
    "instruction": [""],
    "max_tokens_per_query": [0],
    "max_chunks_per_doc": [],
}
_OTHER_NAMES = {
    "output_dimension": "dimensions",
    "normalized": "normalize",
    "truncation": "truncate",
    "truncation_side": "truncation_direction",
}
_MODELS = {"rerank": "a cross-encoder", "classify": "a classifier", "encode_sparse": "a SPLADE model"}


def options_for(method: str, body: Body, job: Job) -> dict[str, Any]:
    """Our own options are taken too."""
    if method in _MODELS and method not in job.route.methods:
        raise WrongModelError(f"this needs {_MODELS[method]}, which {job.route.name} is not")
    if not isinstance(parameters := body.get("parameters") or {}, dict):  # Hugging Face's clients put options there.
        raise InputError("parameters must be an object")
    fields = {name: value for part in (parameters, body) for name, value in part.items() if value is not None}
    for name, harmless in _REFUSED.items():
        if name in fields and fields[name] not in harmless:
            raise InputError(f"{name} would change the result, and umekomi lacks it; leave it out")
    fields = {own: fields[other] for other, own in _OTHER_NAMES.items() if other in fields} | fields
    set_input_type(fields, [fields.get("input_type"), fields.get("task")], job.route)
    if "truncate_prompt_tokens" in fields:
        if (length := fields["truncate_prompt_tokens"]) != -1:
            refuse_shorter("truncate_prompt_tokens", length, job)
        fields["truncate"] = True
    if "truncate" in fields:
        fields.setdefault("overflow", "truncate" if Boolean().check("truncate", fields["truncate"]) else "error")
    if str(fields.get("truncation_direction", "right")).lower() != "right" and fields.get("overflow") != "error":
        raise InputError("the side to truncate must be right; without truncate, all of a long text is read")
    return {name: fields[name] for name in options_of(method) if name in fields}


def refuse_shorter(name: str, length: Any, job: Job) -> None:
    if COUNT.check(name, length) < job.route.max_length:
        raise InputError(
            f"{name} is {length}, but a text is truncated only at the model's {job.route.max_length} tokens; "
            "leave it out, or start the server with --max-seq-len"
        )


def texts_in(body: Body, field: str) -> list[Any]:
    if body.get(field) is None:
        raise InputError(f"the body has no {field}")
    if not (texts := as_list(body[field], field)):
        raise EmptyError(f"{field} is empty")
    if isinstance(texts[0], int) or (isinstance(texts[0], list) and any(isinstance(part, int) for part in texts[0])):
        raise InputError(
            f"{field} holds token ids, which are another tokenizer's; send text. "
            "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )
    return texts


@contextlib.contextmanager
def errors_naming(field: str) -> Iterator[None]:
    """An error about a text names the field that the caller put it in."""
    try:
        yield
    except UmekomiError as error:
        raise type(error)(error.reason, error.index, "query" if error.argument == "query" else field) from None


async def call_of(
    make_call: Callable[..., Call[Any]], texts: list[Any], options: dict[str, Any], job: Job
) -> Call[Any]:
    return await job.aside(lambda: make_call(texts, **options))


async def embeddings(field: str, body: Body, job: Job) -> tuple[Pieces, int]:
    """Return a list of vectors, of length 1 unless the body says otherwise, and the number of tokens."""
    texts, options = texts_in(body, field), {"normalize": True} | options_for("encode", body, job)
    with errors_naming(field):
        call = await call_of(methods.pooled_vectors, texts, options, job)
        items = await job.written(call, lambda answer: items_of(call.read(answer), FLOATS), FLOATS.number_bytes)
    return in_brackets(items), call.token_count


def refuse_a_long_query(query: Any, count: int, job: Job) -> None:
    """It is sent with each text, so the request takes far more than its body."""
    if (size := characters(query) * count) > job.max_message_bytes:
        raise LimitError.of_message(size, job.max_message_bytes, None)


async def ranking(field: str, texts: list[Any], body: Body, job: Job) -> Iterator[Ranked]:
    """The scores run from 0 to 1, unless the body asks for raw ones."""
    options = options_for("rerank", body, job)
    top = next(
        (COUNT.check(name, body[name]) for name in ("top_n", "top_k", "top") if body.get(name) is not None), None
    )
    with errors_naming(field):
        call = await job.aside(lambda: methods.rerank(body.get("query"), texts, top, **options))  # type: ignore[arg-type]
        refuse_a_long_query(body["query"], len(texts), job)
        found = await job.result(call, None)
    return (ranked._replace(score=probability(ranked.score, options, job)) for ranked in found)


def probability(score: float, options: dict[str, Any], job: Job) -> float:
    """A head with one output gives a logit. Its sigmoid depends on no other text, so it compares across calls."""
    if not job.route.gives_logits or options.get("raw_scores"):
        return score
    return 1 / (1 + math.exp(min(-score, 700)))
