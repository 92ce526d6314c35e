"""`train` beside the usual tutorial loop: the last layer and the head, Adam at 4e-4, batches of 8, two epochs."""

import csv
import re
import statistics
import subprocess
import sys
import time

import torch
import transformers
from sklearn.metrics import f1_score

from benchmarks import workloads
from umekomi_server.settings import DEFAULT_MODEL

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def examples(split):
    with workloads.data(f"counterfactual/{split}.tsv").open(encoding="utf-8") as file:
        return [(text, int(label)) for text, label in list(csv.reader(file, delimiter="\t"))[1:]]


def ours(seed):
    """With the start of Python, loading and saving, none of which the tutorial is charged for."""
    files = [workloads.data("counterfactual/train.tsv"), "--validation", workloads.data("counterfactual/valid.tsv")]
    flags = [
        "--label-column",
        "is_counterfactual",
        "--class-weights",
        "none",
        "--seed",
        str(seed),
        "--output",
        workloads.scratch() / f"trained-{seed}",
    ]
    began = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-m", "umekomi_server", "train", *files, *flags], text=True)
    return time.perf_counter() - began, float(re.findall(r"macro-F1 (\S+)", said)[-1])


def tutorial(seed, steps=None, **padding):
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = (
        transformers.AutoModelForSequenceClassification.from_pretrained(DEFAULT_MODEL).to(DEVICE).requires_grad_(False)
    )
    learning = [*model.bert.encoder.layer[-1].parameters(), *model.classifier.parameters()]
    optimizer = torch.optim.Adam([parameter.requires_grad_() for parameter in learning], 4e-4)

    def batches(split, shuffle):
        for texts, labels in torch.utils.data.DataLoader(examples(split), 8, shuffle):
            inputs = tokenizer(list(texts), truncation=True, max_length=512, return_tensors="pt", **padding)
            yield inputs.to(DEVICE), labels.to(DEVICE)

    began, scores = time.perf_counter(), []
    for _ in range(2):
        model.train()
        for step, (inputs, labels) in enumerate(batches("train", True)):
            if step == steps:
                return (time.perf_counter() - began) / steps * 2 * len(examples("train")) / 8
            optimizer.zero_grad()
            model(**inputs, labels=labels).loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            predicted = [
                best for inputs, _ in batches("valid", False) for best in model(**inputs).logits.argmax(1).tolist()
            ]
        scores.append(f1_score([label for _, label in examples("valid")], predicted, average="macro"))
    return time.perf_counter() - began, max(scores)


def run(arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rounds = [(ours(seed), tutorial(seed, padding=True)) for seed in range(3)]
    for name, results in zip(("umekomi", "tutorial, padded to the longest"), zip(*rounds)):
        times, scores = zip(*results)
        print(f"{name}: {statistics.median(times):.0f} s, best epoch's macro-F1 {statistics.mean(scores):.3f} {scores}")
    print(f"tutorial, padded to 512: {tutorial(0, steps=20, padding='max_length'):.0f} s, estimated from 20 steps")
