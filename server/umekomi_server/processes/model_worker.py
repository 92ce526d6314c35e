"""The process that owns one device and turns pieces into rows."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from umekomi_server.model.engine import Engine, PlannedPiece, Result, RunningBatch
from umekomi_server.outputs.plan import Plan
from umekomi_server.pipeline import Pipeline, TokenizerInfo
from umekomi_server.processes.channel import AT, DEVICES, Channel
from umekomi_server.processes.child import receive_setup
from umekomi_server.serving.scheduler import MERGE, PARTIAL


def run(channel: Channel) -> None:
    channel.send((DEVICES, torch.cuda.device_count() if torch.cuda.is_available() else 0))
    settings, path, from_tokenizer, device, threads = receive_setup(channel)
    torch.set_num_threads(threads)
    pipeline = Pipeline(settings, path)
    engine, info = pipeline.load_engine(device, from_tokenizer and TokenizerInfo(*from_tokenizer))
    gc.collect()
    gc.freeze()
    channel.say_ready({"digest": info.digest, "handover": info, "precision": info.precision})
    del info
    _serve(channel, engine, pipeline.plan_of)


def _serve(channel: Channel, engine: Engine, plan_of: Callable[[bytes], Plan]) -> None:
    """Batches are answered in the order given. On a GPU the next is launched while one runs."""
    running: deque[tuple[RunningBatch, dict[int, Result]]] = deque()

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
        is_suspect, _, tasks = channel.receive(watchful=engine.model.device.pace.busy_polls)
        works = [
            PlannedPiece(plan_of(options), data, mode == PARTIAL) for options, mode, data in tasks if mode != MERGE
        ]
        if is_suspect and works:
            while running:
                answer_oldest()
            channel.say_done([engine.run_by_window(works[0], lambda index: channel.send((AT, index)))])
            continue
        merges = {
            at: engine.merge(plan_of(options), data) for at, (options, mode, data) in enumerate(tasks) if mode == MERGE
        }
        running.append((engine.launch(works), merges))
        if running[0][0].is_done:
            answer_oldest()
