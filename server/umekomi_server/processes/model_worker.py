"""The process that owns one device and turns pieces into rows."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack
import torch

from umekomi_server.model.engine import Engine, Launched, Result, Work
from umekomi_server.model.model import Model
from umekomi_server.outputs.plan import Plan, planner
from umekomi_server.processes.channel import AT, DEVICES, Channel
from umekomi_server.processes.child import receive_setup
from umekomi_server.serving.scheduler import MERGE, PARTIAL
from umekomi_server.spec.files import ModelFiles
from umekomi_server.spec.model_spec import read_spec


def run(channel: Channel) -> None:
    channel.send((DEVICES, torch.cuda.device_count() if torch.cuda.is_available() else 0))
    settings, path, from_tokenizer, device, threads = receive_setup(channel)
    torch.set_num_threads(threads)
    files = ModelFiles(settings.model, path)
    spec = read_spec(files, settings)
    model = Model(files, spec, settings, device, *(from_tokenizer or (b"", 0)))
    gc.collect()
    gc.freeze()
    words = msgpack.packb(model.static.words) if spec.is_static else None
    channel.say_ready({"digest": model.digest, "handover": words, "precision": model.encoder.precision})
    del words
    _serve(channel, Engine(model), planner(spec))


def _serve(channel: Channel, engine: Engine, plan_of: Callable[[bytes], Plan]) -> None:
    """Batches are answered in the order given. On a GPU the next is launched while one runs."""
    running: deque[tuple[Launched, dict[int, Result]]] = deque()

    def answer_oldest() -> None:
        launched, merges = running.popleft()
        results: list[Any] = engine.collect(launched)
        for at, merged in merges.items():
            results.insert(at, merged)
        channel.say_done(results)

    while True:
        if running and not channel.has_message():
            if running[0][0].is_done:
                answer_oldest()
            continue
        is_suspect, _, tasks = channel.receive(watchful=engine.model.encoder.device.type == "cuda")
        works = [Work(plan_of(options), data, mode == PARTIAL) for options, mode, data in tasks if mode != MERGE]
        if is_suspect and works:
            while running:
                answer_oldest()
            channel.say_done([engine.run_alone(works[0], lambda index: channel.send((AT, index)))])
            continue
        merges = {
            at: engine.merged(plan_of(options), data) for at, (options, mode, data) in enumerate(tasks) if mode == MERGE
        }
        running.append((engine.launch(works), merges))
        if running[0][0].is_done:
            answer_oldest()
