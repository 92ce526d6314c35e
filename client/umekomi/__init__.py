"""The client of umekomi, a shared server for Japanese BERT vectors."""

from umekomi.asynchronous import AsyncBertClient
from umekomi.blocking import BertClient
from umekomi_shared import __version__
from umekomi_shared.errors import (
    AuthError,
    CallTimeoutError,
    InputError,
    LimitError,
    ModelChangedError,
    ProtocolError,
    ServerError,
    SetupError,
    UmekomiError,
    UnknownModelError,
    UnreachableError,
)
from umekomi_shared.results import (
    ChunkVectors,
    Classification,
    Entity,
    Morpheme,
    Neighbor,
    Ranked,
    SparseVector,
    Tokenization,
    WordVectors,
)

__all__ = [
    "AsyncBertClient",
    "AuthError",
    "BertClient",
    "CallTimeoutError",
    "ChunkVectors",
    "Classification",
    "Entity",
    "InputError",
    "LimitError",
    "ModelChangedError",
    "Morpheme",
    "Neighbor",
    "ProtocolError",
    "Ranked",
    "ServerError",
    "SetupError",
    "SparseVector",
    "Tokenization",
    "UmekomiError",
    "UnknownModelError",
    "UnreachableError",
    "WordVectors",
    "__version__",
]
