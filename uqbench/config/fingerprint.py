"""Process-independent digests of objects in memory, and of a module's values and functions."""

import dataclasses
import dis
import enum
import functools
import hashlib
import io
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from uqbench.config import sources
from uqbench.util import files, tracing

_INCIDENTAL_MEMBERS = ("__firstlineno__", "__annotations_cache__", "__doc__")
"""Class members that change with a comment or a docstring, or when the class's annotations are first read."""


@dataclass(frozen=True)
class ObjectFingerprint:
    """The digest of an object, and the code that it depends on.

    digest: a digest of the object's state, and of any code outside importable modules, with the globals that it uses.
    module_names: the modules that the object refers to or imports.
    source_files: the files of the code in `digest`.
    """

    digest: str = ""
    module_names: frozenset[str] = frozenset()
    source_files: frozenset[str] = frozenset()


def fingerprint_object(obj: object) -> ObjectFingerprint:
    """Return the fingerprint of `obj`, computed by pickling it."""
    stream = io.BytesIO()
    pickler = _FingerprintPickler(stream)
    pickler.dump(obj)
    digest = hashlib.sha256(stream.getvalue()).hexdigest()[:16]
    return ObjectFingerprint(digest, frozenset(pickler.module_names), frozenset(pickler.source_files))


class _FingerprintPickler(cloudpickle.Pickler):
    """A pickler whose output is only hashed. It omits memory addresses, line numbers and the order of sets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()
        self.source_files: set[str] = set()

    def persistent_id(self, obj: Any) -> object:
        if isinstance(obj, CodeType):
            self.source_files.add(obj.co_filename)
            self.module_names.update(_list_imports(obj))
            return _hash_code(obj)
        if isinstance(obj, set | frozenset):
            return sorted(fingerprint_object(element).digest for element in obj)
        if isinstance(obj, str | PurePath):
            file_digests = hash_native_files(str(obj), Path())
            if file_digests:
                return repr((str(obj), file_digests))
        return _hash_tensor(obj)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType | ModuleType):
            self.module_names.add(obj.__name__ if isinstance(obj, ModuleType) else str(obj.__module__))
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            members = {name: member for name, member in reduced[2][0].items() if name not in _INCIDENTAL_MEMBERS}
            # Identify the class by its name instead of cloudpickle's random id.
            return tuple, ((obj.__qualname__, obj.__bases__),), members, *reduced[3:]
        return reduced


def hash_native_files(text: str, directory: Path) -> list[str]:
    """Return the digests of the files at the path `text`, relative to the working directory or to `directory`.

    Only formats that native code reads are hashed, because tracing cannot observe those reads.
    """
    if not text.endswith(tracing.NATIVE_SUFFIXES):
        return []
    candidates = (os.path.expanduser(text), directory / text)
    return sorted({files.hash_file(Path(path)) for path in candidates if os.path.isfile(path)})


def _hash_tensor(obj: object) -> str | None:
    """Return a description of a tensor that includes a hash of its values, or None if `obj` is not a tensor."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(obj, torch.Tensor)):
        return None
    content = obj.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
    return repr((obj.shape, obj.dtype, obj.requires_grad, hashlib.sha256(content).hexdigest()))


def _list_imports(code: CodeType) -> Iterator[str]:
    """Yield the names of the modules that `code` may import, including candidates for submodules."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and instruction.argval:
            module_name = instruction.argval
            yield module_name
            yield from (f"{module_name}.{name}" for name in code.co_names)
        elif isinstance(instruction.argval, CodeType):
            yield from _list_imports(instruction.argval)


@functools.lru_cache(maxsize=4096)
def _hash_code(code: CodeType) -> str:
    """Hash the instructions of `code`, excluding line numbers and docstrings."""
    instructions = []
    for instruction, successor in itertools.pairwise([*dis.get_instructions(code), None]):
        is_incidental = successor and successor.opname == "STORE_NAME" and successor.argval in _INCIDENTAL_MEMBERS
        if instruction and not is_incidental:
            instructions.append((instruction.opname, _describe_constant(instruction.argval)))
    return files.digest(instructions, code.co_varnames)


def _describe_constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _hash_code(value)
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    return repr(value) if isinstance(value, int | float | complex | str | bytes | tuple | slice | None) else ""


@dataclass(frozen=True)
class ModuleState:
    """Digests of the plain values of a module, of its classes, and of its functions' defaults and closures.

    values: the digest of the values, which is the same under any version of Python.
    values_and_bytecode: a digest that also covers the functions' bytecode.
    native_paths: the values that are paths of files in a format that native code reads.
    """

    values: str
    values_and_bytecode: str
    native_paths: frozenset[str]


def read_module_state(module: ModuleType) -> ModuleState:
    """Return the digests of the values and functions that `module` currently holds."""
    describer = _ValueDescriber(str(Path(str(module.__file__)).parent))
    values = hashlib.sha256(repr(describer.describe_members(vars(module))).encode()).hexdigest()[:20]
    return ModuleState(values, files.digest(values, describer.bytecode), frozenset(describer.native_paths))


@dataclass
class _ValueDescriber:
    """Converts values to nested lists of text. It strips `directory` from paths, so moving a module changes nothing."""

    directory: str
    bytecode: list[str] = dataclasses.field(default_factory=list)
    native_paths: set[str] = dataclasses.field(default_factory=set)
    _visited: dict[int, tuple[int, object]] = dataclasses.field(default_factory=dict)

    def describe_members(self, members: Mapping[str, Any]) -> list[object]:
        return [
            (name, self.describe(value))
            for name, value in list(members.items())
            if not name.startswith("__") or (isinstance(value, FunctionType) and not name.startswith("__annotate"))
        ]

    def describe(self, value: Any) -> object:
        if isinstance(value, str | PurePath):
            if str(value).endswith(tracing.NATIVE_SUFFIXES):
                self.native_paths.add(str(value))
            return str(value).removeprefix(self.directory)
        if isinstance(value, int | float | complex | bytes | range | enum.Enum | None):
            return repr(value)
        if isinstance(value, tuple | frozenset):  # Equal constants may or may not be one object.
            return self._describe_container(value)
        if id(value) in self._visited:
            visit_index, _ = self._visited[id(value)]
            return visit_index
        self._visited[id(value)] = (len(self._visited), value)  # The reference prevents reuse of the id.
        if isinstance(value, list | set | dict):
            return self._describe_container(value)
        return _hash_tensor(value) or self._describe_object(value)

    def _describe_container(self, container: Any) -> object:
        if isinstance(container, set | frozenset):
            return sorted(repr(_ValueDescriber(self.directory).describe(element)) for element in container)
        elements = container.items() if isinstance(container, dict) else container
        return type(container).__name__, [self.describe(element) for element in list(elements)]

    def _describe_object(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, staticmethod | classmethod | property | functools._lru_cache_wrapper):
            return self.describe(value.fget if isinstance(value, property) else value.__wrapped__)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            if _is_local_class(value):
                return value.__qualname__, self.describe_members(vars(value))
            return value.__qualname__, _get_stable_module_name(value)
        if type(value).__module__ == "numpy" and hasattr(value, "dtype") and not value.dtype.hasobject:
            return value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).hexdigest()
        is_record = (
            dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace) or _is_local_class(type(value))
        )
        members = self.describe_members(getattr(value, "__dict__", {})) if is_record else None
        return type(value).__qualname__, members

    def _describe_function(self, function: FunctionType) -> object:
        if not sources.is_local_path(Path(function.__code__.co_filename)):
            wrapped = self.describe(getattr(function, "__wrapped__", None))
            return _get_stable_module_name(function), function.__qualname__, wrapped
        cells = [cell.cell_contents for cell in function.__closure__ or () if _has_value(cell)]
        self.bytecode.append(_hash_code(function.__code__))
        return function.__qualname__, self.describe((function.__defaults__, function.__kwdefaults__, *cells))


def _get_stable_module_name(definition: type | FunctionType) -> str:
    """Return the module of `definition`, or just "uqbench", so that moving a public name splits no leaderboard row."""
    module_name = str(definition.__module__)
    return "uqbench" if module_name.startswith("uqbench.") else module_name


def _has_value(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _is_local_class(cls: type) -> bool:
    return sources.is_local_module(sys.modules.get(cls.__module__))


def list_referenced_modules(module: ModuleType) -> list[ModuleType]:
    """Return the local modules that `module` has imported at its top level, or has imported a definition from."""
    values = [value for value in vars(module).values() if isinstance(value, ModuleType | type | FunctionType)]
    modules = [value if isinstance(value, ModuleType) else sys.modules.get(value.__module__) for value in values]
    return [other for other in dict.fromkeys(modules) if other and sources.is_local_module(other)]
