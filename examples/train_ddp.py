"""Trains a digit classifier with DDP. Kill it at any time and rerun it, on any number of processes.

torchrun --nproc-per-node 2 examples/train_ddp.py --checkpoint digits.pt
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from tqdm import tqdm
from training import save, start_process_group

import shardeck


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("digits.pt"))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--global-batch", type=int, default=48)
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--trace", type=Path, help="append each step's samples to this file")
    return parser.parse_args()


class Noisy(TensorDataset):
    """Random augmentation, which `seed_samples` makes the same in a resumed run."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        image, *rest = super().__getitem__(index)
        return image + 0.1 * torch.randn_like(image), *rest


def load_data() -> tuple[TensorDataset, TensorDataset]:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    columns = (images.float() / 16, labels, torch.arange(len(labels)))
    train, test = (
        [column[rows] for column in columns] for rows in (slice(1499), slice(1499, None))
    )
    return Noisy(*train), TensorDataset(*test)


def trace(path: Path, loader: shardeck.DataLoader, indices: torch.Tensor) -> None:
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, indices[: loader.batch_num_real].tolist())
    if dist.get_rank() == 0:
        state, samples = loader.state_dict(), [index for share in shares for index in share]
        with path.open("a") as file:
            print(json.dumps([state["epoch"], state["position"], samples]), file=file)


@torch.no_grad()
def accuracy(
    model: torch.nn.Module, test: TensorDataset, device: torch.device
) -> tuple[float, int]:
    loader = shardeck.DataLoader(test, batch_size=64)
    guesses = torch.cat([model(images.to(device)).argmax(1) for images, _, _ in loader])
    guesses = shardeck.gather(guesses, loader).cpu()
    return (guesses == test.tensors[1]).float().mean().item(), len(guesses)


def main() -> None:
    args, device = parse_arguments(), start_process_group()
    ranks, is_first = dist.get_world_size(), dist.get_rank() == 0
    if args.global_batch % ranks:
        raise SystemExit(f"--global-batch {args.global_batch} does not divide among {ranks} ranks")

    train, test = load_data()
    loader = shardeck.DataLoader(train, args.global_batch // ranks, shuffle=True, seed_samples=True)
    torch.manual_seed(0)
    layers = (torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, device, weights_only=True).items():
            parts[name].load_state_dict(state)
    shardeck.verify(loader)

    parallel = DistributedDataParallel(model)
    for epoch in range(loader.epoch, args.epochs):
        done = len(loader) - loader.remaining
        bar = tqdm(loader, f"epoch {epoch}", initial=done, disable=not is_first)
        for step, (images, labels, indices) in enumerate(bar, done + 1):
            losses = cross_entropy(parallel(images.to(device)), labels.to(device), reduction="none")
            # Padding is left out and the divisor is fixed, so the number of ranks changes nothing.
            loss = losses[: loader.batch_num_real].sum() * ranks / args.global_batch
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if args.trace:
                trace(args.trace, loader, indices)
            if step % args.save_every == 0 or step == len(loader):
                save(args.checkpoint, parts)

    correct, count = accuracy(model, test, device)
    if is_first:
        print(f"accuracy {correct:.3f} on {count} digits")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
