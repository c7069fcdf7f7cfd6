"""What the ranks' loaders send to their workers, which need then import no framework."""

import random

import numpy as np
import torch

from support.streams import SIZE


def input_ids(items):
    return torch.stack([item["input_ids"] for item in items])


class NoisyPairs(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, torch.randint(2**40, ())])


class NoisyTokens(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        draws = [torch.randint(2**30, ()).item(), np.random.randint(2**30), random.getrandbits(30)]
        ids = torch.tensor([index, *draws])
        return {"input_ids": ids, "labels": ids}


def with_noise(item):
    noise = torch.rand(()).item(), np.random.rand(), random.random()
    return item | {"noise": torch.cat([item.get("noise", torch.zeros(0)), torch.tensor(noise)])}
