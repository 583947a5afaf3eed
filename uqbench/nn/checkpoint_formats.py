"""Read the tensors of a checkpoint file. Nothing that the file names is imported or called.

`torch.load(weights_only=True)` rejects a whole file for one dict subclass, pickled module or newer pickle protocol, and
reads no TorchScript archive. Here a pickle only builds inert records, from which the tensors are then collected.
"""

import contextlib
import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import safetensors.torch
import torch
from torch import Tensor

from uqbench.util.errors import UqbenchError

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "QInt32Storage": torch.int32,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_SAVE_ADVICE = "Save the weights alone: torch.save(model.state_dict(), FILE)."


class _Record:
    """An inert stand-in for an object of the class or function `global_name`, with the data that a pickle gave it."""

    global_name = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **keyword_arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        record.entries = {}
        record.state = None
        return record

    def __call__(self, *arguments: Any) -> "_Record":
        return _Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


@dataclass
class _Storage:
    dtype: torch.dtype
    data: Tensor | None = None
    """Its bytes, as uint8. In the legacy format they follow the pickle."""


class _RecordUnpickler(pickle.Unpickler):
    """Replaces each global with a subclass of `_Record`. `read_storage` maps a storage's key to its bytes."""

    def __init__(self, file: IO[bytes], read_storage: Callable[[str], bytes] | None = None) -> None:
        super().__init__(file, encoding="latin1")
        self.read_storage = read_storage
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module_name: str, global_name: str) -> type[_Record]:
        return type("Record", (_Record,), {"global_name": global_name})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # The legacy format stores a module's class with its source.
            return persistent_id[1]
        _, storage_class, key, *_ = persistent_id
        if key not in self.storages:
            data = _to_byte_tensor(self.read_storage(key)) if self.read_storage else None
            self.storages[key] = _Storage(_STORAGE_DTYPES[storage_class.global_name], data)
        return self.storages[key]


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return every tensor in `path`. The keys of nested containers and modules are joined with dots."""
    with _report_unreadable_file(path):
        tensors = _collect_tensors(_read_file(path), {})
    if not tensors:
        raise UqbenchError(f"{path} contains no state dict. {_SAVE_ADVICE}")
    return tensors


def read_training_arguments(path: Path) -> dict[str, Any]:
    """Return the arguments that a training script saved under "args" in a checkpoint, as timm's does, or `{}`.

    path: the checkpoint file.
    """
    with _report_unreadable_file(path):
        content = _read_file(path)
    arguments = content.get("args") if isinstance(content, dict) else None
    arguments = arguments.state if isinstance(arguments, _Record) else arguments
    return arguments if isinstance(arguments, dict) else {}


@contextlib.contextmanager
def _report_unreadable_file(path: Path) -> Iterator[None]:
    """Turn any exception in this context into an error that names `path` and the supported formats."""
    try:
        yield
    except Exception as error:  # A corrupt file raises many types of exception.
        raise UqbenchError(
            f"{path} is not a readable file of weights: {str(error)[:200].rstrip('.')}. Expected a complete file from "
            "torch.save, safetensors, TorchScript or torch.export."
        ) from None


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:
        # A safetensors file starts with an 8-byte length, and then a JSON header.
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        return safetensors.torch.load_file(path) if is_safetensors else _read_content(file)


def _read_content(file: IO[bytes]) -> Any:
    """Read a zip archive, a plain pickle or torch's legacy format, according to the first bytes of `file`."""
    signature = file.read(2)
    file.seek(0)
    if signature == b"PK":
        with zipfile.ZipFile(file) as archive:
            return _read_archive(archive)
    if not signature.startswith(pickle.PROTO):
        raise ValueError(f"it starts with {file.read(24)!r}")
    content = _RecordUnpickler(file).load()
    return _read_legacy_format(file) if content == _LEGACY_MAGIC_NUMBER else content


def _read_legacy_format(file: IO[bytes]) -> Any:
    """Read what follows the magic number in the format of torch before 1.6."""
    for _ in ("protocol version", "system information"):
        _RecordUnpickler(file).load()
    unpickler = _RecordUnpickler(file)
    content = unpickler.load()
    for key in _RecordUnpickler(file).load():
        storage = unpickler.storages[key]
        byte_count = int.from_bytes(file.read(8), "little") * storage.dtype.itemsize
        storage.data = _to_byte_tensor(file.read(byte_count))
        if len(storage.data) != byte_count:
            raise ValueError("it is truncated")
    return content


def _read_archive(archive: zipfile.ZipFile) -> Any:
    """Read a zip archive from torch.save, torch.jit.save or torch.export.save."""
    members = {name.split("/", 1)[-1]: name for name in archive.namelist()}

    def read_member(name: str) -> bytes:
        return archive.read(members[name])

    if "byteorder" in members and read_member("byteorder") != b"little":
        raise ValueError("it was written on a big-endian machine")
    if "data.pkl" in members:
        return _RecordUnpickler(io.BytesIO(read_member("data.pkl")), lambda key: read_member(f"data/{key}")).load()
    for name in members:
        if name.endswith("_weights_config.json"):
            config = json.loads(read_member(name))["config"]
            return {key: _read_exported_tensor(entry, read_member) for key, entry in config.items()}
        if name in ("data/weights/model.pt", "serialized_state_dict.pt"):  # Earlier versions of torch.export.
            return _read_content(io.BytesIO(read_member(name)))
    raise ValueError("it is a zip archive with no torch weights")


def _read_exported_tensor(entry: dict[str, Any], read_member: Callable[[str], bytes]) -> Any:
    """Read the tensor that `entry` of a torch.export weights configuration describes."""
    from torch._export.serde.serialize import deserialize_scalar_type

    data = read_member(f"data/weights/{entry['path_name']}")
    if entry["use_pickle"]:
        return _read_content(io.BytesIO(data))
    layout = entry["tensor_meta"]
    shape = [size["as_int"] for size in layout["sizes"]]
    strides = [stride["as_int"] for stride in layout["strides"]]
    values = _to_byte_tensor(data).view(deserialize_scalar_type(layout["dtype"]))
    return values.as_strided(shape, strides, layout["storage_offset"]["as_int"])


def _to_byte_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def _rebuild_tensor(record: _Record) -> Tensor | None:
    """Return the tensor that `record` describes, or None if it describes anything else."""
    match record.global_name, record.arguments:
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_):
            return _rebuild_tensor(data)
        case "_rebuild_from_type" | "_rebuild_from_type_v2", (record_class, _, arguments, *_):
            return _rebuild_tensor(record_class(*arguments))
        case "_rebuild_qtensor", _:
            raise ValueError("it is quantised, and only float weights can be scored")
        case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", (storage, offset, shape, strides, *extra):
            if isinstance(storage, _Record):  # pickle.dump embeds each storage in the legacy format.
                storage = _read_content(io.BytesIO(storage.arguments[0]))
            dtype = getattr(torch, extra[2].global_name) if record.global_name.endswith("v3") else storage.dtype
            tensor: Tensor = storage.data.view(dtype).as_strided(shape, strides, offset)
            return tensor
    return None


def _iterate_children(content: Any) -> Iterator[tuple[str, Any]]:
    """Yield the key and value of each item of a container. An empty key adds no level to a tensor's name."""
    match content:
        case dict() if {"_parameters", "_buffers", "_modules"} <= content.keys():
            yield from (("", content[name]) for name in ("_parameters", "_buffers", "_modules"))
        case dict():
            yield from ((str(key), value) for key, value in content.items())
        case list() | tuple():
            yield from ((str(index), value) for index, value in enumerate(content))
        case _Record(global_name="OrderedDict", arguments=(list() as pairs,)):  # As Python 2 pickled it.
            yield from ((str(key), value) for key, value in pairs)
        case _Record():
            yield "", content.entries or content.state


def _collect_tensors(content: Any, visited: dict[int, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Flatten `content`. `visited` has the result for each container's id, which also ends reference cycles."""
    if isinstance(content, Tensor):
        return {"": content}
    if not isinstance(content, dict | list | tuple | _Record):
        return {}
    if id(content) not in visited:
        visited[id(content)] = {}
        if isinstance(content, _Record) and (tensor := _rebuild_tensor(content)) is not None:
            visited[id(content)] = {"": tensor}
        else:
            visited[id(content)] = {
                f"{key}.{name}".strip("."): tensor
                for key, child in _iterate_children(content)
                for name, tensor in _collect_tensors(child, visited).items()
            }
    return visited[id(content)]
