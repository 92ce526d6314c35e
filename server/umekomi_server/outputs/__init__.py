"""The kinds of output. Each has a subclass of `Plan`. None of them imports torch."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable

from umekomi_server.outputs.plan import Plan
from umekomi_server.spec.model_spec import ModelSpec
from umekomi_shared.options import Options

# For each method of a request: what makes its Plan from the model's spec and the request's options.
OUTPUTS = {
    "encode": "umekomi_server.outputs.encode:plan_encode",
    "encode_with_tokens": "umekomi_server.outputs.encode:plan_encode_with_tokens",
    "encode_words": "umekomi_server.outputs.words:WordsPlan",
    "encode_chunks": "umekomi_server.outputs.chunks:ChunksPlan",
    "encode_sparse": "umekomi_server.outputs.sparse:SparsePlan",
    "tokenize": "umekomi_server.outputs.tokenization:TokenizationPlan",
    "token_offsets": "umekomi_server.outputs.token_offsets:TokenOffsetsPlan",
    "classify": "umekomi_server.outputs.labels:ClassifyPlan",
    "rerank": "umekomi_server.outputs.labels:RerankPlan",
    "tag": "umekomi_server.outputs.tags:TagPlan",
    "neighbors": "umekomi_server.outputs.neighbors:NeighborsPlan",
}


def planner(spec: ModelSpec) -> Callable[[bytes], Plan]:
    """Return a function from a request's packed options to its plan. Equal options give the same object."""
    makers = {method: pkgutil.resolve_name(name) for method, name in OUTPUTS.items()}

    @functools.lru_cache(256)
    def plan_of(packed_options: bytes) -> Plan:
        options = Options.unpack(packed_options, makers)
        return makers[options.method](spec, options)

    return plan_of
