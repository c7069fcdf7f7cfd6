"""Takes a small GPT through four stages, and copies no corpus. It needs no download.

1. The main run, with the long documents held out.
2. An anneal on the documents that score well, once new files have arrived.
3. Four times the length, on the long documents and on what the earlier stages left unread.
4. Packed chats, in which only the answers are targets.

Kill it at any time and rerun it, on one, two or four processes: it trains on the same tokens.

torchrun --nproc-per-node 2 examples/stages.py --folder run/stages
"""

import argparse
import builtins
import sysconfig
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pretrain import GPT, take_updates
from training import save, start_process_group

import shardeck
from shardeck import Corpus, Sequences

SEQ_LEN, STAGES = 32, ("main", "anneal", "long", "chat")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("run/stages"), help="for all files")
    parser.add_argument("--updates", type=int, default=50, help="in each stage")
    parser.add_argument("--save-every", type=int, default=10, help="updates between checkpoints")
    parser.add_argument("--trace", type=Path, help="append each sequence's checksum to this file")
    return parser.parse_args()


def tokenize(folder: Path) -> None:
    """Stands in for the jobs that wrote your token files and scored their documents."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    (folder / "scores").mkdir(parents=True, exist_ok=True)
    for shard, name in enumerate(("web/0", "web/1", "web/2", "new/3")):
        texts = [text for path in modules[shard::4] for text in path.read_bytes().split(b"\n\n")]
        Corpus.write(folder / name, map(list, texts), "uint8")
        np.save(folder / f"scores/{shard}", [b"#" in text or b'"""' in text for text in texts])

    known = [(name, value) for name, value in vars(builtins).items() if callable(value)]
    answers = [(name, (value.__doc__ or "").partition("\n")[0][:80]) for name, value in known]
    chats = [(f"Q: {name}?\nA: ".encode(), f"{answer}\n".encode()) for name, answer in answers]
    masks = ([0] * len(question) + [1] * len(answer) for question, answer in chats)
    Corpus.write(folder / "chat", (list(b"".join(chat)) for chat in chats), "uint8", masks)


def sources_of(stage: str, folder: Path, ended: dict | None) -> dict[str, Sequences]:
    """`ended` is the loader's state at the end of the stage before."""
    files = [folder / "web"] if stage == "main" else [folder / "web", folder / "new"]
    corpus = Corpus(files)

    def train(mask: np.ndarray) -> Corpus:
        return corpus.select(mask).split("98,2", by="file")[0]  # new files move no document

    is_long = corpus.lengths() > 16 * SEQ_LEN
    if stage == "main":
        return {"web": Sequences(train(~is_long), SEQ_LEN)}
    if stage == "anneal":
        scores = np.concatenate([np.load(path) for path in sorted(folder.glob("scores/*.npy"))])
        good = Sequences(train(~is_long & (scores > 0.5)), SEQ_LEN)
        return {"web": Sequences(train(~is_long), SEQ_LEN, after=ended), "good": good}
    if stage == "long":
        rest = Sequences(train(~is_long), 4 * SEQ_LEN, after=ended)
        return {"web": rest, "long": Sequences(train(is_long), 4 * SEQ_LEN)}
    return {"chat": Sequences(Corpus(folder / "chat"), 4 * SEQ_LEN, packing="whole")}


def load_data(stage: str, folder: Path, ended: dict | None, updates: int) -> shardeck.DataLoader:
    sources = sources_of(stage, folder, ended)
    for name, data in sources.items() if dist.get_rank() == 0 else ():
        data.corpus.save(folder / f"{stage}-{name}.corpus")  # for shardeck --corpora
    mix = shardeck.MixtureSampler(sources, [1 if name == "web" else 3 for name in sources])
    global_batch_size = 32 if stage in ("main", "anneal") else 8  # the same number of tokens
    last_update = updates * (STAGES.index(stage) + 1)
    batches = shardeck.ScheduledBatchSampler(mix, 2, global_batch_size, last_update)
    return shardeck.DataLoader(mix.concat(), batch_sampler=batches)


def main() -> None:
    args, device = parse_arguments(), start_process_group()
    if dist.get_rank() == 0 and not (args.folder / "chat.idx").exists():
        tokenize(args.folder)
    torch.manual_seed(0)
    model = GPT(4 * SEQ_LEN).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)

    saved = None
    for stage in STAGES:
        dist.barrier()
        loader = load_data(stage, args.folder, saved and saved["loader"], args.updates)
        # Each stage has a checkpoint of its own, since the next one is built on its last state.
        if (checkpoint := args.folder / f"{stage}.pt").exists():
            saved = torch.load(checkpoint, device, weights_only=True)
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["loader"], remix=True)
        shardeck.verify(loader)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        for done, _ in take_updates(parts, device, args.trace):
            if done % args.save_every == 0 or done % args.updates == 0:
                save(checkpoint, parts)
        dist.barrier()
        saved = torch.load(checkpoint, device, weights_only=True)
        if dist.get_rank() == 0:
            print(f"after {stage}: {loader.sampler.consumed()}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
