"""Pretrains a small GPT on Python's own library and manual, a byte a token. It needs no download.

Kill it at any time and rerun it, on one, two or four processes: it trains on the same tokens.

torchrun --nproc-per-node 2 examples/pretrain.py --folder run

Upload run/*.bin and run/*.idx, and `--tokens s3://bucket/folder` reads them there, even in mid-run.
"""

import argparse
import json
import os
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from training import save, start_process_group

import shardeck

SEQ_LEN, WIDTH, HEADS = 64, 64, 4
Batch = dict[str, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("run"), help="for tokens and state")
    parser.add_argument(
        "--tokens", type=lambda url: url.rstrip("/"), help="a URL or folder to read tokens from"
    )
    parser.add_argument("--updates", type=int, default=600)
    parser.add_argument("--save-every", type=int, default=50, help="updates between checkpoints")
    parser.add_argument(
        "--trace", type=Path, help="append a checksum of each sequence to this file"
    )
    return parser.parse_args()


def tokenize(folder: Path) -> None:
    """Stands in for the job that wrote your token files."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {
        "code": (module.read_bytes() for module in modules),
        "manual": (page.encode() for page in sorted(set(topics.values()))),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, documents in texts.items():
        if not (folder / f"{name}.idx").exists():
            shardeck.Corpus.write(folder / name, map(list, documents), "uint8")


def load_data(folder: Path | str, updates: int) -> tuple[shardeck.DataLoader, dict]:
    train, valid = {}, {}
    for name in ("code", "manual"):
        most, rest = shardeck.Corpus(f"{folder}/{name}").split("98,2")
        train[name] = shardeck.Sequences(most, SEQ_LEN)
        valid[name] = shardeck.Sequences(rest, SEQ_LEN, shuffle=False)

    ramp = shardeck.BatchSchedule([(0, 8), (20, 16), (40, 32)])
    anneal = ramp.samples_before(updates * 4 // 5)
    weights = [(0, {"code": 3, "manual": 1}), (anneal, {"code": 1, "manual": 3})]
    mix = shardeck.MixtureSampler(train, weights)
    batches = shardeck.ScheduledBatchSampler(mix, 2, ramp, updates)
    loader = shardeck.DataLoader(mix.concat(), batch_sampler=batches)
    return loader, valid


class GPT(nn.Module):
    def __init__(self, seq_len: int = SEQ_LEN) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(seq_len, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, batch: Batch) -> torch.Tensor:
        """Each target's loss. It is 0 for a target of -100, which lies in the next document."""
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        documents = (batch["position_ids"] == 0).cumsum(1)
        # A token sees those up to itself in its own document. Each head takes a copy of the mask.
        visible = (documents[:, :, None] == documents[:, None, :]).tril()
        mask = ~visible.repeat_interleave(HEADS, dim=0)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return cross_entropy(self.head(hidden).mT, batch["targets"], reduction="none")


def on(device: torch.device, batch: Batch) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}


@torch.no_grad()
def validate(model: GPT, loader: shardeck.DataLoader, device: torch.device) -> tuple[float, int]:
    """The mean loss, and the targets that it is over: each once, on any number of processes."""
    rows = []
    for batch in loader:
        losses, counted = model(on(device, batch)).cpu(), batch["targets"] != -100
        rows.append(torch.stack([losses.sum(1), counted.sum(1)], 1))
    total, targets = shardeck.gather(torch.cat(rows), loader).double().sum(0).tolist()
    return total / targets, int(targets)


def trace(path: Path, update: int, batch: Batch) -> None:
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, [zlib.crc32(row) for row in batch["input_ids"].numpy()])
    if dist.get_rank() == 0:
        with path.open("a") as file:
            print(json.dumps([os.getpid(), update, shares]), file=file)


def take_updates(
    parts: dict, device: torch.device, trace_file: Path | None, tally: Callable | None = None
) -> Iterator[tuple[int, torch.Tensor]]:
    """After each update, it yields how many are done, and the last batch's loss."""
    loader, optimizer = parts["loader"], parts["optimizer"]
    parallel = DistributedDataParallel(parts["model"])
    for batch in loader:
        with nullcontext() if loader.ends_update else parallel.no_sync():
            loss = (losses := parallel(on(device, batch))).mean()
            (loss / loader.accumulation).backward()
        if tally:
            tally(batch, losses.detach().cpu())
        if trace_file:
            trace(trace_file, loader.update, batch)
        if loader.ends_update:
            optimizer.step()
            optimizer.zero_grad()
            yield loader.update + 1, loss


def main() -> None:
    args, device = parse_arguments(), start_process_group()
    is_first, checkpoint = dist.get_rank() == 0, args.folder / "checkpoint.pt"
    args.folder.mkdir(parents=True, exist_ok=True)
    if is_first and not args.tokens:
        tokenize(args.folder)
    dist.barrier()
    loader, valid = load_data(args.tokens or args.folder, args.updates)

    torch.manual_seed(0)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"], remix=True)  # more --updates move the anneal
    shardeck.verify(loader)

    bar = tqdm(total=args.updates, unit="update", disable=not is_first)
    for done, loss in take_updates(parts, device, args.trace):
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
        bar.update(done - bar.n)
        if done % args.save_every == 0 or done == args.updates:
            save(checkpoint, parts)
    bar.close()

    for name, drawn in loader.sampler.consumed().items():
        loss, targets = validate(model, shardeck.DataLoader(valid[name], batch_size=64), device)
        if is_first:
            print(f"{name}: {drawn} sequences, validation loss {loss:.3f} on {targets} targets")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
