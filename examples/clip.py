"""Trains a tiny CLIP on a mixture of tar shards and MDS shards, in which one image is corrupt.

Kill it at any time and rerun it, on any number of processes that divides the batch: it trains on
the same images, with the same augmentations. It needs Pillow and scikit-learn, and no download.

python examples/clip_data.py digits
torchrun --nproc-per-node 2 examples/clip.py --data digits

Upload the folder, and `--data s3://bucket/digits` reads it there, even in mid-run.
"""

import argparse
import io
import json
import random
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from training import save, start_process_group

import shardeck

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIDE, WORDS, VOCABULARY, WIDTH = 16, 6, 1024, 32
Batch = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=lambda url: url.rstrip("/"), default="digits", help="a folder or a URL"
    )
    parser.add_argument("--checkpoint", type=Path, default=Path("clip.pt"))
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--global-batch", type=int, default=48)
    parser.add_argument("--workers", type=int, default=1, help="for each process")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument(
        "--trace", type=Path, help="append each image's key and checksum to this file"
    )
    return parser.parse_args()


def tokenize(caption: str) -> torch.Tensor:
    tokens = [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in caption.split()]
    return torch.tensor((tokens + [0] * WORDS)[:WORDS])


def to_pixels(file: bytes, augment: bool) -> torch.Tensor:
    image = Image.open(io.BytesIO(file)).convert("L")
    if augment:  # `seed_samples` makes these draws the same in a resumed run
        shift = random.randint(-2, 2), random.randint(-2, 2)
        image = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR, translate=shift)
    pixels = torch.from_numpy(np.array(image.resize((SIDE, SIDE)))) / 128 - 0.5
    return pixels + 0.05 * torch.randn_like(pixels) if augment else pixels


def from_tar(record: dict[str, Any], augment: bool) -> Batch:
    """A tar's fields are all bytes."""
    image, text = to_pixels(record["jpg"], augment), tokenize(record["txt"].decode())
    return {"key": record["__key__"], "image": image, "text": text, "label": int(record["cls"])}


def from_mds(record: dict[str, Any], augment: bool) -> Batch:
    """MDS has types, so only the image is still bytes."""
    image, text = to_pixels(record["image"], augment), tokenize(record["caption"])
    return {"key": record["__key__"], "image": image, "text": text, "label": record["label"]}


def load_data(root: str) -> tuple[shardeck.MixtureSampler, dict]:
    train, valid = {}, {}
    for name, path, decode in (("tar", "tar.records", from_tar), ("mds", "mds", from_mds)):
        most, rest = shardeck.Records(f"{root}/{path}").split("90,10")
        train[name] = most.map(partial(decode, augment=True), on_error="replace")
        valid[name] = rest.map(partial(decode, augment=False))
    # In a bucket, a chunk of 16 neighbours takes one request.
    return shardeck.MixtureSampler(train, {"tar": 3, "mds": 1}, chunk=16), valid


class CLIP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.images = nn.Sequential(
            nn.Flatten(), nn.Linear(SIDE * SIDE, 128), nn.GELU(), nn.Linear(128, WIDTH)
        )
        self.texts = nn.Sequential(
            nn.EmbeddingBag(VOCABULARY, WIDTH, padding_idx=0), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, images: torch.Tensor, texts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return normalize(self.images(images)), normalize(self.texts(texts))


def of_all_ranks(own: torch.Tensor) -> torch.Tensor:
    shares = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, own.detach())
    shares[dist.get_rank()] = own  # with its gradient
    return torch.cat(shares)


def contrastive_loss(images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """Over the global batch, so the number of ranks changes nothing."""
    logits = 10 * of_all_ranks(images) @ of_all_ranks(texts).T
    pairs = torch.arange(len(logits), device=logits.device)
    return (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2


def trace(path: Path, loader: shardeck.DataLoader, batch: Batch) -> None:
    shares, checksums = (
        [None] * dist.get_world_size(),
        map(zlib.crc32, batch["image"].cpu().numpy()),
    )
    dist.all_gather_object(shares, list(zip(batch["key"], checksums, strict=True)))
    if dist.get_rank() == 0:
        state, images = loader.state_dict(), [image for share in shares for image in share]
        with path.open("a") as file:
            print(json.dumps([state["epoch"], state["position"], images]), file=file)


@torch.no_grad()
def accuracy(model: CLIP, data: Any, device: torch.device) -> tuple[float, int]:
    """How often an image is nearest to the caption of its own digit."""
    captions = torch.stack([tokenize(f"the digit {name}") for name in NAMES]).to(device)
    loader, hits = shardeck.DataLoader(data, batch_size=64, device=device), []
    for batch in loader:
        images, texts = model(batch["image"], captions)
        hits.append((images @ texts.T).argmax(1) == batch["label"])
    hits = shardeck.gather(torch.cat(hits).float(), loader)
    return hits.mean().item(), len(hits)


def main() -> None:
    args, device = parse_arguments(), start_process_group()
    ranks, is_first = dist.get_world_size(), dist.get_rank() == 0
    if args.global_batch % ranks:
        raise SystemExit(f"--global-batch {args.global_batch} does not divide among {ranks} ranks")

    mix, valid = load_data(args.data)
    loader = shardeck.DataLoader(
        mix.concat(),
        args.global_batch // ranks,
        sampler=mix,
        num_workers=args.workers,
        drop_last=True,
        seed_samples=True,
        device=device,
    )
    torch.manual_seed(0)
    model = CLIP().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, device, weights_only=True).items():
            parts[name].load_state_dict(state)
    shardeck.verify(loader)

    parallel = DistributedDataParallel(model)
    for epoch in range(loader.epoch, args.epochs):
        done = len(loader) - loader.remaining
        bar = tqdm(loader, f"epoch {epoch}", initial=done, disable=not is_first)
        for step, batch in enumerate(bar, done + 1):
            loss = contrastive_loss(*parallel(batch["image"], batch["text"]))
            optimizer.zero_grad()
            (loss * ranks).backward()  # Each rank has a part of the gradient, and DDP averages.
            optimizer.step()
            if args.trace:
                trace(args.trace, loader, batch)
            if step % args.save_every == 0 or step == len(loader):
                save(args.checkpoint, parts)

    replaced = torch.tensor(int(loader.read_stats()["replaced"]), device=device)
    dist.all_reduce(replaced)
    results = {name: accuracy(model, data, device) for name, data in valid.items()}
    if is_first:
        print(f"replaced {replaced.item()} images since this start")
        for name, (correct, count) in results.items():
            print(f"{name}: accuracy {correct:.3f} on {count} images")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
