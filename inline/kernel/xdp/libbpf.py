"""The few calls of libbpf that Inline needs. Each raises OSError."""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

LIBRARY = "libbpf.so.1"
BPF_XDP = 37
GENERIC_MODE, DRIVER_MODE = 2, 4

_Pointer = ctypes.c_void_p


class _LinkOptions(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("flags", ctypes.c_uint32))


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(LIBRARY, use_errno=True)
    for name in ("bpf_object__open_file", "bpf_object__find_map_by_name", "bpf_object__find_program_by_name"):
        getattr(library, name).restype = _Pointer
    library.libbpf_set_print(None)
    return library


def _call(name: str, *arguments: Any) -> int:
    """A failure is a negative code, or a null pointer."""
    result: int | None = getattr(_library(), name)(*arguments)
    if result is None or result < 0:
        code = ctypes.get_errno() if result is None else -result
        raise OSError(code, os.strerror(code))
    return result


def possible_cores() -> int:
    return _call("libbpf_num_possible_cpus")


class Map:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def put(self, key: bytes, value: bytes) -> None:
        _call("bpf_map_update_elem", self.descriptor, key, value, ctypes.c_uint64(0))

    def put_all(self, entries: Mapping[bytes, bytes]) -> None:
        if entries:
            count = ctypes.byref(ctypes.c_uint32(len(entries)))
            _call(
                "bpf_map_update_batch",
                self.descriptor,
                b"".join(entries),
                b"".join(entries.values()),
                count,
                None,
            )

    def delete_all(self, keys: Collection[bytes]) -> None:
        """Each must be there."""
        if keys:
            count = ctypes.byref(ctypes.c_uint32(len(keys)))
            _call("bpf_map_delete_batch", self.descriptor, b"".join(keys), count, None)

    def get(self, key: bytes, size: int) -> bytes:
        value = ctypes.create_string_buffer(size)
        _call("bpf_map_lookup_elem", self.descriptor, key, value)
        return value.raw

    def mapped(self, size: int) -> memoryview:
        """An array's own memory."""
        return memoryview(mmap.mmap(self.descriptor, size))

    def pop(self, size: int) -> bytes | None:
        """The oldest value of a queue."""
        value = ctypes.create_string_buffer(size)
        result = _library().bpf_map_lookup_and_delete_elem(self.descriptor, None, value)
        return None if result == -errno.ENOENT else value.raw


class Program:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def attach(self, index: int, hook: int, flags: int) -> int:
        """A link's descriptor. The program goes when that is closed, and a link never displaces another."""
        options = _LinkOptions(ctypes.sizeof(_LinkOptions), flags)
        return _call("bpf_link_create", self.descriptor, index, hook, ctypes.byref(options))

    def take_over(self, link: int) -> None:
        """Replace the program on a link, in one step."""
        _call("bpf_link_update", link, self.descriptor, None)


class ObjectFile:
    """Loaded. `sizes` names every map, and gives its entries."""

    def __init__(self, path: Path, sizes: Mapping[str, int]) -> None:
        self._object = _Pointer(_call("bpf_object__open_file", bytes(path), None))
        try:
            maps = {
                name: _Pointer(_call("bpf_object__find_map_by_name", self._object, name.encode()))
                for name in sizes
            }
            for name, size in sizes.items():
                _call("bpf_map__set_max_entries", maps[name], size)
            _call("bpf_object__load", self._object)
        except OSError:
            self.close()
            raise
        self.maps = {name: Map(_call("bpf_map__fd", each)) for name, each in maps.items()}

    def program(self, name: str) -> Program:
        found = _call("bpf_object__find_program_by_name", self._object, name.encode())
        return Program(_call("bpf_program__fd", _Pointer(found)))

    def close(self) -> None:
        _library().bpf_object__close(self._object)


def interface_of(link: int) -> int:
    """The index of the interface that a link is on, or 0 if that has gone."""
    info = ctypes.create_string_buffer(24)
    _call("bpf_obj_get_info_by_fd", link, info, ctypes.byref(ctypes.c_uint32(len(info))))
    index: int = struct.unpack_from("=I", info, 16)[0]
    return index
