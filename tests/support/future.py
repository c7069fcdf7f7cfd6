"""Runs short jobs on edited copies of the frameworks, and prints how each went.

Each copy is imported in a fork of this process, so that torch is imported only once.
"""

import importlib.util
import json
import multiprocessing
import re
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch._dynamo  # which an optimizer would import in each fork

import shardeck


def edited(package, edits, folder):
    """Copies a package, with regular expressions replaced in its files and their names."""
    source = Path(importlib.util.find_spec(package).origin).parent
    copy = shutil.copytree(source, folder / package)
    for pattern, replacement in edits.items():
        count = 0
        for path in list(copy.rglob("*.py")):
            text, found = re.subn(pattern, replacement, path.read_text())
            if found:
                path.write_text(text)
            if re.fullmatch(pattern, path.stem):
                path.rename(path.with_stem(replacement))
            count += found
        assert count, f"{package} has no {pattern}"
    sys.path.insert(0, str(folder))


def loader():
    return shardeck.DataLoader(range(8), 2)


def plain():
    from accelerate import Accelerator

    return [batch.tolist() for batch in Accelerator(cpu=True).prepare(loader())]


def sharded():
    """The second of two processes, over torch's loader."""
    from accelerate.data_loader import prepare_data_loader

    given = torch.utils.data.DataLoader(range(8), 2, sampler=loader().sampler)
    return [b.tolist() for b in prepare_data_loader(given, num_processes=2, process_index=1)]


def helper():
    from accelerate import Accelerator, find_executable_batch_size

    from shardeck.integrations.accelerate import prepare

    @find_executable_batch_size
    def under_one_of_accelerates_frames(_):
        prepared = prepare(Accelerator(cpu=True), loader())
        assert len(prepared.sampler) == 8
        return [batch.tolist() for batch in prepared]

    return under_one_of_accelerates_frames()


def trainer(*callbacks):
    import lightning
    from hosts.lightning.parts import QUIET, Recorder

    model, options = Recorder(), {"accelerator": "cpu", "max_epochs": 1, **QUIET}
    lightning.Trainer(callbacks=list(callbacks), **options).fit(model, loader())
    return model.trained


def elastic():
    from shardeck.integrations.lightning import ElasticResume

    return trainer(ElasticResume())


def fabric():
    import lightning

    return [b.tolist() for b in lightning.Fabric(accelerator="cpu").setup_dataloaders(loader())]


def nodes():
    from torchdata.nodes import Loader, SamplerWrapper

    return list(Loader(SamplerWrapper(loader().batch_sampler)))


def outcomes(package, edits, jobs, folder):
    edited(package, edits, folder)
    found = {"version": importlib.import_module(package).__version__}
    for job in jobs:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = {"batches": globals()[job]()}
            except Exception as error:
                result = {"error": f"{type(error).__name__}: {error}"}
        messages = (str(warning.message) for warning in caught)
        found[job] = result | {"warnings": [m for m in messages if m.startswith("shardeck")]}
    shutil.rmtree(folder)
    return found


def main(cases):
    import torchmetrics  # noqa: F401 (most of the time that Lightning takes to import)

    found = {}
    for number, (name, case) in enumerate(cases.items()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            found[name] = fork.submit(outcomes, *case, Path(f"copy{number}").resolve()).result()
    assert not {"accelerate", "lightning", "torchdata"} & set(sys.modules)
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
