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
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from driftbridge import __version__, ranks
from driftbridge.errors import DriftbridgeError, InputError, RankError
from driftbridge.files import check_writable, replacing

Built = TypeVar("Built")

FORMAT = 1
INDEX = "run.json"
MOST_INDEX = 2**28
"""Bytes of run.json. Real ones have a few thousand for each span."""
TENSORS = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")


def check_destination(folder: Path) -> None:
    """Refuse a folder where saving would fail, or would replace something that is not a run."""
    check_writable(folder)
    index = folder / INDEX
    if index.exists() and not (index.is_file() and b'"driftbridge"' in index.read_bytes()[:200]):
        raise InputError(f"{index} exists and is not a driftbridge run. Choose another folder.")


def save(folder: Path, content: dict[str, Any], classes: Sequence[type]) -> None:
    """Write `content`: plain values, tensors and instances of `classes`, nested in any way."""
    if ranks.rank():
        return
    check_destination(folder)
    tensors: dict[str, Tensor] = {}
    tree = _encode(content, classes, tensors)
    blob = safetensors.torch.save(tensors)
    name = _name_of(blob)
    index = {"driftbridge": __version__, "format": FORMAT, "tensors": name}
    index |= {"checksum": _checksum(tree), "content": tree}
    text = json.dumps(index, indent=1, ensure_ascii=False, allow_nan=False)
    with replacing(folder / name) as draft:
        draft.write_bytes(blob)
    with replacing(folder / INDEX) as draft:
        draft.write_text(text, encoding="utf-8")
    for old in folder.iterdir():
        if TENSORS.fullmatch(old.name) and old.name != name:
            old.unlink()


def load(
    folder: Path,
    classes: Sequence[type],
    build: Callable[..., Built],
    read: Callable[[str], bytes] | None = None,
) -> Built:
    """Read back what `save` wrote, and pass it to `build` by name. `read` gives a file's bytes."""
    read = read or partial(_read, folder)
    text = ranks.fetched(partial(read, INDEX))
    try:
        index = json.loads(text)
        if index["format"] > FORMAT:
            raise _Newer(index["driftbridge"])
        name = index["tensors"]
        if not TENSORS.fullmatch(name):
            raise ValueError(f"{name!r} is not a tensor file inside the run")
        if index.get("checksum") not in (None, _checksum(index["content"])):
            raise ValueError(f"{INDEX} has been edited, and does not match its checksum")
        blob = ranks.fetched(partial(read, name))
        if _name_of(blob) != name:
            raise ValueError(f"{name} does not match its checksum")
        known = {kind.__name__: kind for kind in classes}
        return build(**_decode(index["content"], known, safetensors.torch.load(blob)))
    except _Newer as newer:
        raise InputError(
            f"{folder} was saved by driftbridge {newer}. Upgrade to open it."
        ) from None
    except RankError:
        raise
    except (
        ArithmeticError,
        safetensors.SafetensorError,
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


def _read(folder: Path, name: str) -> bytes:
    path = folder / name
    if path.is_symlink():
        raise InputError(f"{path} is a link, and a run is read only from files inside the run.")
    if not path.is_file():
        lack = f"{folder} is not a saved run: it has no {INDEX}. `fit` makes one."
        raise InputError(lack if name == INDEX else f"{name} is missing.")
    if name == INDEX and path.stat().st_size > MOST_INDEX:
        raise InputError(f"{path} is over {MOST_INDEX >> 20} MiB, too large to be a run's index.")
    return path.read_bytes()


def _checksum(tree: Any) -> str:
    """The same however the file is indented, or its lines end."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(tree))).encode()).hexdigest()[:16]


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
