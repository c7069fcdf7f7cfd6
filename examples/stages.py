"""Takes a small GPT through the four stages of stages.yaml. It needs no download.

1. The main run, with the long documents held out.
2. An anneal on the documents that score well.
3. Four times the length, on the long documents and on what the earlier stages left unread.
4. Packed chats, in which only the answers are targets.

Kill it at any time and rerun it, on one, two or four processes: it trains on the same tokens.
Meanwhile you may edit the recipe's copy in the folder.

torchrun --nproc-per-node 2 examples/stages.py --folder run/stages
"""

import argparse
import builtins
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pretrain import GPT, Batch, take_updates, validate
from training import save, start_process_group

import shardeck

LONGEST = 128


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("run/stages"), help="for all files")
    parser.add_argument("--scale", type=float, default=1, help="below 1 for a proxy run")
    parser.add_argument("--save-every", type=int, default=10, help="updates between checkpoints")
    parser.add_argument("--trace", type=Path, help="append each sequence's checksum to this file")
    return parser.parse_args()


def prepare(folder: Path) -> None:
    """Stands in for the jobs that wrote your token files, scored them and selected from them."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    texts = [text for path in modules for text in path.read_bytes().split(b"\n\n")]
    corpus = shardeck.Corpus.write(folder / "web", map(list, texts), "uint8")
    is_long, is_good = corpus.lengths() > 4 * LONGEST, np.array([b"#" in text for text in texts])
    for name, chosen in (("short", ~is_long), ("good", is_good & ~is_long), ("long", is_long)):
        corpus.select(chosen).save(folder / f"{name}.corpus")

    known = [(name, value) for name, value in vars(builtins).items() if callable(value)]
    answers = [(name, (value.__doc__ or "").partition("\n")[0][:80]) for name, value in known]
    chats = [(f"Q: {name}?\nA: ".encode(), f"{answer}\n".encode()) for name, answer in answers]
    masks = ([0] * len(question) + [1] * len(answer) for question, answer in chats)
    shardeck.Corpus.write(folder / "chat", (list(b"".join(each)) for each in chats), "uint8", masks)
    shutil.copy(Path(__file__).with_suffix(".yaml"), folder / "recipe.yaml")


class Tally:
    """Each source's tokens, targets and summed loss, over all ranks, since the last report."""

    def __init__(self, sources: list[str]) -> None:
        self.sources, self.sums = sources, torch.zeros(len(sources), 3)

    def add(self, batch: Batch, losses: torch.Tensor) -> None:
        rows = [(batch["input_ids"] != 0).sum(1), (batch["targets"] != -100).sum(1), losses.sum(1)]
        self.sums.index_add_(0, batch["source"], torch.stack(rows, 1))  # No text has a 0.

    def report(self, when: str, device: torch.device) -> None:
        dist.all_reduce(sums := self.sums.to(device))
        for name, (tokens, targets, loss) in zip(self.sources, sums.tolist(), strict=True):
            log(f"{when}, {name}: {tokens:.0f} tokens, loss {loss / max(targets, 1):.3f}")
        self.sums.zero_()


def report_validation(when: str, model: GPT, loaders: dict, device: torch.device) -> None:
    for name, loader in loaders.items():
        log(f"{when}, {name}: validation loss {validate(model, loader, device)[0]:.3f}")


def log(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    args, device = parse_arguments(), start_process_group()
    if dist.get_rank() == 0 and not (args.folder / "recipe.yaml").exists():
        prepare(args.folder)
    dist.barrier()
    torch.manual_seed(0)
    model = GPT(LONGEST).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    saved, checkpoint = {}, args.folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    recipe = shardeck.Recipe(args.folder / "recipe.yaml", args.scale)
    for stage in recipe.stages(saved.get("loader")):
        parts = {"model": model, "optimizer": optimizer, "loader": stage.loader(batch_size=2)}
        tally = Tally(stage.sources)
        for done, _ in take_updates(parts, device, args.trace, tally.add):
            if done == stage.updates.stop:
                report_validation(f"after {stage.name}", model, stage.validation(64), device)
            if done == stage.updates.stop or done % args.save_every == 0:
                tally.report(f"{stage.name}, {done} updates", device)
                save(checkpoint, parts)

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
