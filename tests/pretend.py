"""A pretend accelerator, to check where tensors are placed on a machine that has none.

Tensors stay in main memory, but some are marked as being on the device. Mixing the two kinds then
fails as it would there, and each wait for the device is counted.
"""

import traceback
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

WAITS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "nonzero",
    "unique",
    "equal",
    "bincount",
}
UPLOADS = {"tensor", "as_tensor", "new_tensor"}
MAY_MIX = {
    "copy_",
    "__set__",
    "expand_as",
    "view_as",
    "_has_compatible_shallow_copy_type",
    "_fused_adam_",
    "_foreach_copy_",
}


def marked(x):
    return getattr(x.untyped_storage(), "on_device", False)


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls, "cpu")
        made.place = torch.device(device)
        return made

    def __init__(self, device="cpu"):
        pass

    device = property(lambda self: self.place)


class Accelerator(TorchFunctionMode):
    """`name` is a type of device. Like Apple's own, "mps" refuses float64."""

    def __init__(self, name):
        super().__init__()
        self.device, self.waits = torch.device(name), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu", "is_mps"):
            device = self.device if marked(args[0]) else torch.device("cpu")
            wanted = func.__self__.__name__
            return device if wanted == "device" else device.type == wanted[3:]
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__deepcopy__":
            return self._mark(func(*args), marked(args[0]))
        if name in ("to", "cpu"):
            return self._move(name, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there = any(map(marked, tensors))
        if there:
            self._check(name, args, tensors)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type != "cpu", "cpu"
            if name == "as_tensor" and isinstance(args[0], torch.Tensor):
                return self._move(
                    "to",
                    args[0],
                    self.device if there else "cpu",
                    kwargs.get("dtype") or args[0].dtype,
                )
        if (
            kwargs.get("generator") is not None
            and (kwargs["generator"].device.type != "cpu") != there
        ):
            raise RuntimeError(f"{name} was given a generator on another device")
        if there and name in UPLOADS and not isinstance(args[-1], torch.Tensor):
            self._wait()
        result = func(*args, **kwargs)
        if name in MAY_MIX:
            return result
        return self._mark(
            result.clone() if there and name == "as_tensor" and not tensors else result, there
        )

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot become an array")
        indexing = name in ("__getitem__", "__setitem__")
        index = [x for x in tree_leaves(args[1]) if isinstance(x, torch.Tensor)] if indexing else []
        if name in WAITS or any(x.dtype == torch.bool or not marked(x) for x in index):
            self._wait()
        rest = [x for x in tensors if not any(x is each for each in index)]
        if name not in MAY_MIX and any(x.ndim and not marked(x) for x in rest):
            raise RuntimeError(f"{name} was given tensors on two devices")

    def _move(self, name, x, *args, copy=False, **kwargs):
        if name == "cpu":
            there, dtype = False, None
        elif args and isinstance(args[0], torch.Tensor):
            there, dtype = marked(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            there = marked(x) if device is None else device.type != "cpu"
        if there != marked(x):
            self._wait()
        layout = kwargs.get("memory_format", torch.preserve_format)
        return self._mark(
            x.to(dtype or x.dtype, copy=copy or there != marked(x), memory_format=layout), there
        )

    def _mark(self, result, there):
        for x in tree_leaves(result) if there else ():
            if isinstance(x, torch.Tensor):
                if x.dtype == torch.float64 and self.device.type == "mps":
                    raise TypeError("This device has no float64")
                x.untyped_storage().on_device = True
        return result

    def _wait(self):
        for frame, line in traceback.walk_stack(None):
            if "/driftbridge/" in frame.f_code.co_filename:
                self.waits[f"{frame.f_code.co_filename.rpartition('/')[2]}:{line}"] += 1
                return
