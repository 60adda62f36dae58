"""Saved runs: a folder with `run.json` and one safetensors file. Nothing is pickled.

An object is stored as the name of its class and the arguments of its constructor, which it keeps
as attributes. Only the classes that a caller lists can be built on loading.

The tensor file is named after its checksum and written first; `run.json` is then swapped in by
one rename. So at every moment the folder holds either the old run or the new one, whole.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from driftbridge import __version__
from driftbridge.errors import DriftbridgeError, InputError
from driftbridge.files import check_writable, replacing

Built = TypeVar("Built")

FORMAT = 1
INDEX = "run.json"
TENSORS = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")


def check_destination(folder: Path) -> None:
    """Refuse a folder where saving would fail, or would replace something that is not a run."""
    check_writable(folder)
    index = folder / INDEX
    if index.exists() and not (index.is_file() and b'"driftbridge"' in index.read_bytes()[:200]):
        raise InputError(f"{index} exists and is not a driftbridge run. Choose another folder.")


def save(folder: Path, content: dict[str, Any], classes: Sequence[type]) -> None:
    """Write `content`: plain values, tensors and instances of `classes`, nested in any way."""
    check_destination(folder)
    tensors: dict[str, Tensor] = {}
    tree = _encode(content, classes, tensors)
    blob = safetensors.torch.save(tensors)
    name = _name_of(blob)
    index = {"driftbridge": __version__, "format": FORMAT, "tensors": name, "content": tree}
    text = json.dumps(index, indent=1, ensure_ascii=False, allow_nan=False)
    with replacing(folder / name) as draft:
        draft.write_bytes(blob)
    with replacing(folder / INDEX) as draft:
        draft.write_text(text, encoding="utf-8")
    for old in folder.iterdir():
        if TENSORS.fullmatch(old.name) and old.name != name:
            old.unlink()


def load(folder: Path, classes: Sequence[type], build: Callable[..., Built]) -> Built:
    """Read back what `save` wrote, and pass it to `build` by name."""
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is not a saved run: it has no {INDEX}. `fit` makes one.")
    try:
        index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
        if index["format"] > FORMAT:
            raise _Newer(index["driftbridge"])
        name = index["tensors"]
        if not TENSORS.fullmatch(name) or (folder / name).is_symlink():
            raise ValueError(f"{name!r} is not a tensor file inside the run")
        blob = (folder / name).read_bytes()
        if _name_of(blob) != name:
            raise ValueError(f"{name} does not match its checksum")
        known = {kind.__name__: kind for kind in classes}
        return build(**_decode(index["content"], known, safetensors.torch.load(blob)))
    except _Newer as newer:
        raise InputError(
            f"{folder} was saved by driftbridge {newer}. Upgrade to open it."
        ) from None
    except (
        DriftbridgeError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"The run in {folder} is damaged: {cause}. Restore it or fit again."
        ) from error


class _Newer(Exception):
    """The run has a later format than this version reads."""


def _name_of(blob: bytes) -> str:
    return f"tensors-{hashlib.sha256(blob).hexdigest()[:16]}.safetensors"


def _is_network(kind: type) -> bool:
    """Networks are stored with their weights; fields are rebuilt from their arguments alone."""
    return issubclass(kind, nn.Module) and kind.__module__.startswith("driftbridge.nn")


def _encode(value: Any, classes: Sequence[type], tensors: dict[str, Tensor]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, list | tuple):
        return [_encode(item, classes, tensors) for item in value]
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, classes, tensors) for key, item in value.items()}}
    kind = type(value)
    if kind not in classes:
        raise InputError(
            f"A {kind.__name__} cannot be saved in a run; save its state_dict instead."
        )
    names = inspect.signature(kind).parameters
    arguments = {name: _encode(getattr(value, name), classes, tensors) for name in names}
    weights = (
        {"weights": _encode(value.state_dict(), classes, tensors)} if _is_network(kind) else {}
    )
    return {"class": kind.__name__, "arguments": arguments} | weights


def _decode(node: Any, classes: dict[str, type], tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, classes, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return tensors[node["tensor"]]
    if "dict" in node:
        return {key: _decode(item, classes, tensors) for key, item in node["dict"].items()}
    kind = classes[node["class"]]
    arguments = {name: _decode(item, classes, tensors) for name, item in node["arguments"].items()}
    if not _is_network(kind):
        return kind(**arguments)
    # Built without memory, so that sizes in the file allocate nothing and no random state is used.
    with torch.device("meta"):
        network = kind(**arguments)
    network.load_state_dict(_decode(node["weights"], classes, tensors), assign=True)
    return network.eval().requires_grad_(False)
