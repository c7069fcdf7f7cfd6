"""Chats with loss masks, and a model's loss over them when it reads one at a time."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from hosts.transformers.documents import EOS, tiny
from shardeck import Corpus, Sequences

SEQ_LEN = 32


def random_chats(count=26, seed=0):
    """(tokens, mask) for each. The turns alternate, and only the assistant's are targets."""
    generator, chats = np.random.default_rng(seed), []
    for _ in range(count):
        turns = generator.integers(1, 5, 2 * generator.integers(1, 3))
        mask = np.repeat(np.arange(len(turns)) % 2, turns).tolist()
        chats.append(([*generator.integers(1, EOS, len(mask)).tolist(), EOS], [*mask, 1]))
    return chats


# They fill eight rows, and the model guesses a few of their targets.
CHATS = random_chats(seed=3)


def packed(prefix, chats=CHATS, masked=True, **options):
    documents, masks = zip(*chats, strict=True)
    corpus = Corpus.write(prefix, documents, "uint8", loss_masks=masks if masked else None)
    return Sequences(corpus, SEQ_LEN, **{"packing": "whole", "style": "transformers"} | options)


def pieces_in(data, rows=None, chats=CHATS):
    """What the rows hold, as chats. A piece that is cut short has the next token as a target."""
    spans = [span for row in rows or range(len(data)) for span in data.spans(row)]
    return [tuple(each[start : stop + 1] for each in chats[at]) for at, start, stop in spans]


class Alone(NamedTuple):
    total: float
    targets: int
    #: Of the mean loss.
    gradient: torch.Tensor
    accuracy: float
    entropy: float


def one_at_a_time(chats=CHATS, loss="nll", smoothing=0.0):
    model, logits, targets = tiny(), [], []
    for tokens, mask in chats:
        tokens, kept = torch.tensor(tokens), torch.tensor(mask[1:], dtype=torch.bool)
        logits.append(model(tokens[None]).logits[0, :-1][kept])
        targets.append(tokens[1:][kept])
    logits, targets = torch.cat(logits), torch.cat(targets)
    losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    if loss == "dft":
        losses = losses * (-losses).exp().detach()
    losses.mean().backward()
    return Alone(
        losses.sum().item(),
        len(targets),
        torch.cat([parameter.grad.flatten() for parameter in model.parameters()]),
        (logits.argmax(1) == targets).float().mean().item(),
        torch.distributions.Categorical(logits=logits).entropy().mean().item(),
    )


#: One update then subtracts the gradient itself.
PLAIN_DESCENT = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
# The Trainer joins the ranks' losses only when it logs them.
PLAIN_DESCENT |= {"logging_strategy": "steps", "logging_steps": 1}


def assert_trains_as(trainer, alone):
    loss = trainer.train().training_loss
    assert loss * alone.targets == pytest.approx(alone.total, rel=1e-5)
    pairs = zip(tiny().parameters(), trainer.model.parameters(), strict=True)
    gradient = torch.cat([(before - after).flatten() for before, after in pairs])
    torch.testing.assert_close(gradient, alone.gradient, atol=2e-5, rtol=0)


def summed_loss(prediction):
    """From `predict`'s logits and labels, which must have a row for each sequence."""
    logits, labels = map(torch.as_tensor, (prediction.predictions, prediction.label_ids))
    assert labels.shape[1] == SEQ_LEN
    losses = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return losses.item()
