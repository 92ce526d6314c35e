"""`umekomi-server train`: running the epochs, and saving the classifier."""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from umekomi.files.lock import locked
from umekomi_server.embedder import Embedder
from umekomi_server.model.pooling import PartialRows, merge
from umekomi_server.settings import TrainingSettings
from umekomi_server.spec.families import TRAINING_RECORD, TRAINING_RECORD_FORMAT, family_of
from umekomi_server.text import sentencepiece_files
from umekomi_server.training.examples import read_split
from umekomi_server.training.features import Features
from umekomi_server.training.learner import Learner
from umekomi_server.training.objectives import Verdict
from umekomi_shared.errors import InputError

_TOKENIZER_FILES = [
    *"vocab.txt vocab.json merges.txt tokenizer.json tokenizer_config.json".split(),
    *"special_tokens_map.json added_tokens.json".split(),
    *sentencepiece_files.FILES,
]


def train(arguments: argparse.Namespace, model_settings: dict[str, Any], settings: TrainingSettings) -> None:
    output: Path = arguments.output
    _check_free(output)
    training, validation, objective = read_split(arguments, settings)
    print(f"{len(training):,} texts to train on, {len(validation):,} to validate on, {objective}", flush=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        _locked_output(output),
        Embedder(**model_settings) as embedder,
        tempfile.TemporaryDirectory(".partial", f".{output.name}.", output.parent) as scratch,
    ):
        if not embedder.pipeline.is_transformer:
            raise InputError("train needs a transformer, and this model is none")
        if family_of(embedder.pipeline.files).is_rinna:
            raise InputError("train can't count positions as rinna's RoBERTa does; choose another model")
        depth, asked = embedder.pipeline.spec.num_layers, settings.train_layers
        if asked != "all" and asked not in map(str, range(depth + 1)):
            raise InputError(f"--train-layers is {asked}; it must be from 0 to {depth}, or all")
        frozen = 0 if asked == "all" else depth - int(asked)
        torch.manual_seed(settings.seed)
        learner = Learner(embedder.pipeline.files, objective, depth, frozen, embedder.engine.model.device.torch_device)
        parts = [Features(part, objective, embedder, frozen, Path(scratch)) for part in (training, validation)]
        learner.skip_frozen_layers(parts[0])
        usual_rate = {0: 2e-3, 1: 4e-4}.get(depth - frozen, 5e-5)
        rate = usual_rate if settings.learning_rate is None else settings.learning_rate
        epoch, verdict = _fit(learner, parts[0], parts[1], settings, rate)
        objective.finish(learner.model)
        unfinished = Path(scratch, "model")
        _save(learner, embedder, unfinished)
        _move_into_place(unfinished, output)
    print(f"kept epoch {epoch}: {verdict.figures}", *verdict.details, sep="\n")
    if verdict.failing:
        print(f"On the validation texts this model is no better than {verdict.failing}.")
        print(f"It is in {output}, but before you use it, try more texts, --epochs or --train-layers.")
    else:
        print(f"serve it with: umekomi-server serve --model {output}")


def _check_free(output: Path) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists; remove it, or choose another --output")


@contextlib.contextmanager
def _locked_output(output: Path) -> Iterator[None]:
    with locked(output.absolute()):
        _check_free(output)  # Another run may have finished while this one read its input.
        yield


def _move_into_place(model: Path, output: Path) -> None:
    try:
        model.replace(output)  # It replaces nothing but an empty folder.
    except OSError as error:
        spare = model.replace(output.absolute().with_name(f"{output.absolute().name}-{uuid.uuid4().hex[:8]}"))
        raise InputError(f"{output} can't be written ({error.strerror}), so the model is in {spare}") from None


def _fit(
    learner: Learner, training: Features, validation: Features, settings: TrainingSettings, rate: float
) -> tuple[int, Verdict]:
    """Leaves the model as it was after its best epoch."""
    random, parameters = np.random.default_rng(settings.seed), list(learner.parameters.values())
    optimizer = torch.optim.AdamW(parameters, rate, fused=True)
    steps = settings.epochs * len(training.batches(settings.batch_size))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 16, steps)
    history: list[tuple[tuple[float, ...], int, Verdict]] = []
    for epoch in range(1, settings.epochs + 1):
        learner.model.train()
        total = 0.0
        for windows in tqdm(training.batches(settings.batch_size, random), f"epoch {epoch}", leave=False, disable=None):
            logits = learner.logits(training, windows)
            targets = torch.from_numpy(training.targets[training.example_of_window[windows]])
            loss = learner.objective.loss(logits, targets.to(logits.device))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            total += loss.item() * len(windows)
        if not np.isfinite(total):
            raise InputError("the loss is no longer finite; lower --learning-rate")
        verdict = _validate(learner, validation)
        print(f"epoch {epoch}: training loss {total / len(training.starts):.4f}, {verdict.figures}", flush=True)
        history.append((verdict.merit, epoch, verdict))
        if max(history)[1] == epoch:
            best = learner.snapshot()
    learner.model.load_state_dict(best, strict=False)
    return max(history)[1:]


@torch.no_grad()
def _validate(learner: Learner, features: Features) -> Verdict:
    """A text's windows are merged as the server merges them."""
    learner.model.eval()
    by_window = np.empty((len(features.starts), learner.model.config.num_labels), np.float32)
    for windows in features.batches(32):
        by_window[windows] = learner.objective.predictions(learner.logits(features, windows)).cpu().numpy()
    partials = PartialRows(by_window, features.lengths, np.diff(features.example_of_window, prepend=-1) > 0)
    return learner.objective.judge(merge(partials, ("mean",)), features.targets)


def _save(learner: Learner, embedder: Embedder, folder: Path) -> None:
    files, tokenizer, spec = embedder.pipeline.files, embedder.tokenizer, embedder.pipeline.spec
    learner.model.save_pretrained(folder)
    # safetensors makes its files private whatever the umask, and a server runs as another user.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)
    for name in _TOKENIZER_FILES:
        if files.has(files.encoder_folder + name):
            (folder / name).write_bytes(files.read(files.encoder_folder + name))
    record = {"segmenter": tokenizer.segmenter, "normalization": tokenizer.normalization, "lower_case": spec.lower_case}
    record |= {} if tokenizer.word_form == "surface" else {"word_form": tokenizer.word_form}
    record |= {"pooling": {"layers": spec.layers, "strategy": spec.strategy, "normalize": spec.normalize}}
    # A classifier that is trained further keeps its format, since that decides how it reads text.
    version = files.json(TRAINING_RECORD).get("format", TRAINING_RECORD_FORMAT)
    (folder / TRAINING_RECORD).write_text(
        json.dumps({"format": version, **record, "max_length": spec.max_length}, indent=2)
    )
