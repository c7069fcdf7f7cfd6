"""The libraries that write records, from build/hosts."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import pytest
from support.processes import ROOT

LIBRARIES = ROOT / "build/hosts"


def import_makers():
    assert (LIBRARIES / "streaming").exists(), "`make hosts` installs the libraries"
    # Their `__init__` files are not run. img2dataset's needs wandb and OpenCV, and Mosaic's needs
    # transformers. The writers and the readers need none of those.
    for name in ("img2dataset", "streaming", "streaming.base"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(LIBRARIES.joinpath(*name.split(".")))]
    modules = {
        "webdataset": "webdataset",
        "img2dataset": "img2dataset.writer",
        "mds": "streaming.base.format",
        "mds_compression": "streaming.base.compression",
        "mds_encodings": "streaming.base.format.mds.encodings",
        "mds_local": "streaming.base.local",
        "mds_util": "streaming.base.util",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(LIBRARIES)])
        return SimpleNamespace(**{key: importlib.import_module(at) for key, at in modules.items()})
