"""The blocking client."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Concatenate, Self

import numpy as np

from umekomi import methods
from umekomi.calls import Answer, Call, Results
from umekomi.transport.connection import RemoteServer
from umekomi.transport.pool import Pool, Waiter
from umekomi.transport.running_call import RunningCall
from umekomi_shared.addresses import Address
from umekomi_shared.model_names import requested_model


def _blocking[**P, T](make_call: Callable[P, Call[T]]) -> Callable[Concatenate[BlockingMethods, P], T]:
    def method(self: BlockingMethods, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(make_call(*args, **kwargs))

    return methods.documented_as(make_call, method)


class BlockingMethods:
    """The public methods, over any source of answers."""

    encode = _blocking(methods.encode)
    encode_words = _blocking(methods.encode_words)
    encode_chunks = _blocking(methods.encode_chunks)
    encode_sparse = _blocking(methods.encode_sparse)
    tokenize = _blocking(methods.tokenize)
    similarity = _blocking(methods.similarity)
    classify = _blocking(methods.classify)
    tag = _blocking(methods.tag)
    rerank = _blocking(methods.rerank)
    neighbors = _blocking(methods.neighbors)
    status = _blocking(methods.status)
    models = _blocking(methods.models)

    def stream(self, texts: Iterable[Any], **options: Any) -> Iterator[np.ndarray]:
        """The array of each text of any iterable, in order and in constant memory. The options are `encode`'s."""
        return (row for rows in self.chunk_results(methods.stream(texts, **options)) for row in rows)

    def run[T](self, call: Call[T]) -> T:
        with Results(call) as results, contextlib.closing(self._answers(call)) as answers:
            for answer in answers:
                results.keep(answer)
            return results.finish()

    def chunk_results(self, call: Call[Any]) -> Iterator[Any]:
        """The results of each chunk of a call."""
        with Results(call) as results, contextlib.closing(self._answers(call)) as answers:
            for answer in answers:
                yield results.read(answer)

    def close(self) -> None:
        raise NotImplementedError

    def _answers(self, call: Call[Any]) -> Generator[Answer]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BertClient(BlockingMethods):
    """A client of a umekomi server. One client may be shared by threads, and goes on working after a fork.

    `address` is `host:port` or a connection string; it defaults to $UMEKOMI_SERVER, else localhost:5550.
    `model` names the served model for the calls that name none; it defaults to the server's first.
    A call fails when the server has been silent for `connect_timeout` seconds, or, once it has answered this
    client, for `reconnect_timeout` seconds. A busy server is not silent.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        model: str | None = None,
        connect_timeout: float = 4,
        reconnect_timeout: float = 60,
    ) -> None:
        self._server = RemoteServer(Address.parse(address), connect_timeout, reconnect_timeout, requested_model(model))
        self._name = os.urandom(8).hex()
        self._pools: dict[int, Pool] = {}  # by process id, since a fork leaves sockets dead and may leave locks held

    def __repr__(self) -> str:
        return f"BertClient({str(self._server.address)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pools": {}}

    def close(self) -> None:
        self._pool().close_idle()

    def _answers(self, call: Call[Any]) -> Generator[Answer]:
        waiter = Waiter()
        connection = self._pool().join(waiter)
        try:
            with RunningCall(connection, call, self._name, waiter.wake) as running:
                while not running.done:
                    if not connection.is_usable:  # after a fork, or Ctrl-C in a thread that shared it
                        connection = self._pool().join(waiter)
                        running.move_to(connection)
                    waiter.has_reply = False
                    if answer := running.step():
                        yield answer
                    elif not running.done:
                        connection.wait(waiter)
        finally:
            connection.waiters.discard(waiter)

    def _pool(self) -> Pool:
        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, Pool(self._server))
