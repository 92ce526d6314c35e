"""The process that speaks bert-as-service's protocol: requests on a PULL socket, replies published by identity."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
import zmq
import zmq.asyncio

from umekomi import LimitError, UmekomiError, methods
from umekomi.calls import Answer, Call
from umekomi_server.gateways.bert_serving import formats
from umekomi_server.gateways.gateway import ANYONE, Caller, Gateway
from umekomi_server.gateways.job import Job
from umekomi_server.gateways.json_body import read_json
from umekomi_server.gateways.memory import Holding
from umekomi_server.processes.channel import Channel
from umekomi_server.serving.client_socket import listen

_REQUEST_BYTES = 16 * 1024  # what a waiting request costs beside its body


@dataclass
class _Sender:
    """One bert-serving client."""

    requests: set[asyncio.Task[None]] = field(default_factory=set)
    # This bounds the replies that are held for a client that doesn't read them.
    open_replies: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))

    def cancel_all(self) -> None:
        for task in self.requests:
            task.cancel()


class BertServingServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._settings = gateway, gateway.settings
        context = zmq.asyncio.Context()
        self._requests, self._replies = context.socket(zmq.PULL), context.socket(zmq.XPUB)
        self._requests.rcvhwm = self._replies.sndhwm = 16
        # ZeroMQ silently drops a message over this size, and the client would wait for ever. So it is set well above
        # our own limit, and a message between the two gets an error.
        self._requests.maxmsgsize = 16 * self._settings.max_message_bytes
        self._replies.maxmsgsize = 1024
        self._replies.setsockopt(zmq.XPUB_NODROP, 1)
        asked = gateway.earlier_ports or map(int, str(self._settings.bert_serving_ports).split(","))
        self.ports = [
            listen(listener, self._settings.host, port)
            for listener, port in zip((self._requests, self._replies), asked)
        ]
        self._subscribed: set[bytes] = set()
        self._senders: dict[bytes, _Sender] = {}
        self._held_bytes = 0
        self._is_stopping = False

    async def serve(self) -> None:
        subscriptions, reading = asyncio.create_task(self._follow_subscriptions()), asyncio.create_task(self._read())
        self._gateway.report_ready(self.ports, stop=reading.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await reading
        self._is_stopping = True
        unanswered = [task for sender in self._senders.values() for task in sender.requests]
        await asyncio.gather(*unanswered, return_exceptions=True)
        subscriptions.cancel()
        self._replies.context.destroy(linger=2000)

    async def _read(self) -> None:
        while True:
            while self._is_full:
                await asyncio.sleep(0.01)
            frames = await self._requests.recv_multipart()
            if len(frames) == 4 and frames[1] != b"TERMINATION":
                self._begin(*frames[:3])
            await asyncio.sleep(0)

    def _begin(self, identity: bytes, body: bytes, request_id: bytes) -> None:
        sender, size = self._senders.setdefault(identity, _Sender()), len(body) + _REQUEST_BYTES

        def end(task: asyncio.Task[None]) -> None:
            self._held_bytes -= size
            sender.requests.remove(task)
            if not sender.requests:
                del self._senders[identity]

        self._held_bytes += size
        task = asyncio.create_task(self._answer(sender, identity, body, request_id))
        sender.requests.add(task)
        task.add_done_callback(end)

    async def _follow_subscriptions(self) -> None:
        while True:
            notice = await self._replies.recv()
            identity = notice[1:]
            if notice.startswith(b"\x01"):
                self._subscribed.add(identity)
            elif notice.startswith(b"\x00"):
                self._subscribed.discard(identity)
                self._senders.get(identity, _Sender()).cancel_all()

    async def _answer(self, sender: _Sender, identity: bytes, body: bytes, request_id: bytes) -> None:
        async with sender.open_replies, contextlib.AsyncExitStack() as until_sent:
            try:
                holding = until_sent.enter_context(self._gateway.memory.holding(identity.hex()))
                frames = await self._frames(Caller(ANYONE, identity.hex()), holding, body)
            except UmekomiError as error:
                self._gateway.record_failure(error, ANYONE, next(iter(self._gateway.routes), ""), "bert-serving")
                # The protocol has no error reply. Its client raises a TypeError that quotes a dtype it can't read,
                # as long as that has no comma, which would make it a list of types.
                message = f"umekomi: {error}".replace(",", "")
                frames = [orjson.dumps({"dtype": message, "shape": [0], "tokens": ""}), b""]
            began = time.monotonic()
            while time.monotonic() - began < self._reply_timeout(identity):
                # A reply that is published before the client's subscription has arrived would be lost.
                if identity in self._subscribed:
                    with contextlib.suppress(zmq.Again):
                        await self._replies.send_multipart([identity, *frames, request_id], zmq.NOBLOCK, copy=False)
                        return
                await asyncio.sleep(0.005)
            sender.cancel_all()

    def _reply_timeout(self, identity: bytes) -> float:
        """How many seconds a reply waits to be read. It is short when the waiting would hold up others."""
        return 2 if self._is_stopping or self._is_full else 120 if identity in self._subscribed else 20

    @property
    def _is_full(self) -> bool:
        return self._held_bytes > self._settings.max_queued_bytes / 4

    async def _frames(self, caller: Caller, holding: Holding, body: bytes) -> list[Any]:
        if body in (b"SHOW_CONFIG", b"SHOW_STATUS"):
            return [orjson.dumps(formats.status_from(await self._gateway.status(timeout=None)))]
        if len(body) > self._settings.max_message_bytes:
            raise LimitError.of_message(len(body), self._settings.max_message_bytes, None)
        await self._gateway.started()
        with self._gateway.holding(self._gateway.default_route) as route:
            async with self._gateway.job(route, caller, holding, len(body)) as job:
                return await _encoded(await read_json(body, self._settings.max_message_bytes, job.hold), job)


async def _encoded(given: Any, job: Job) -> list[Any]:
    texts, is_tokenized = await job.aside(lambda: formats.texts_from(given))
    call: Call[Any] = await job.aside(lambda: methods.encode_with_tokens(texts, is_tokenized=is_tokenized))
    tokens: list[bytes] = []

    def read(answer: Answer) -> list[np.ndarray]:
        """The tokens' names become JSON at once, since millions of them as objects would take gigabytes."""
        arrays, names = zip(*read_with_tokens(answer))
        tokens.append(orjson.dumps(names)[1:-1])
        return list(arrays)

    read_with_tokens, call.read = call.read, read
    arrays = await job.result(call, number_bytes=4)
    array = await job.aside(lambda: formats.array_from(arrays, job.max_reply_bytes))
    names = orjson.Fragment(b"[%s]" % b",".join(tokens))
    return [orjson.dumps({"dtype": str(array.dtype), "shape": array.shape, "tokens": names}), array]


def run(channel: Channel) -> None:
    async def main() -> None:
        await BertServingServer(Gateway(channel)).serve()

    asyncio.run(main())
