"""Fine-tunes a pretrained MiniLM to tell which standard-library module a docstring is from.

torchrun --nproc-per-node 2 examples/with_transformers.py

The model is downloaded from huggingface.co. A rerun resumes from the latest checkpoint.
"""

import gc
import importlib
import inspect
import os

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import shardeck
from shardeck.integrations.transformers import Trainer

MODEL, OUTPUT = "sentence-transformers/all-MiniLM-L6-v2", "docstring-classifier"
MODULES = ("os", "math", "operator", "inspect")

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
train, test = [], []
for label, name in enumerate(MODULES):
    functions = inspect.getmembers(importlib.import_module(name), inspect.isroutine)
    texts = sorted({function.__doc__ for _, function in functions if function.__doc__})
    rows = [{**tokenizer(text, truncation=True, max_length=24), "labels": label} for text in texts]
    train.append([row for at, row in enumerate(rows) if at % 5])
    test += rows[::5]


def accuracy(results: transformers.EvalPrediction) -> dict[str, float]:
    hits = results.predictions.argmax(1) == results.label_ids
    return {"accuracy": hits.mean(), "rows": len(hits)}


on_cpu = not torch.cuda.is_available()
arguments = transformers.TrainingArguments(
    OUTPUT,
    num_train_epochs=1,
    learning_rate=3e-4,
    save_steps=10,
    save_total_limit=1,
    use_cpu=on_cpu,
    ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
    report_to="none",
)
dataset = torch.utils.data.ConcatDataset(train)
trainer = Trainer(
    transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(MODULES)),
    arguments,
    train_dataset=dataset,
    eval_dataset=test,
    processing_class=tokenizer,
    compute_metrics=accuracy,
    # Optional. `os` has the most functions by far, so draw from the modules equally.
    train_sampler=shardeck.MixtureSampler(dataset, [1] * len(MODULES), epoch_size=400),
)
trainer.train(get_last_checkpoint(OUTPUT) if os.path.isdir(OUTPUT) else None)
metrics = trainer.evaluate()
if trainer.is_world_process_zero():
    print(f"accuracy {metrics['eval_accuracy']:.3f} on {metrics['eval_rows']} of {len(test)} rows")
trainer.accelerator.wait_for_everyone()
# The wrapped model holds the process group, whose gloo threads could abort Python's exit.
del trainer
gc.collect()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
