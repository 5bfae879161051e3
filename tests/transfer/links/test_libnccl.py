"""Holds the binding and its stand-in to the real NCCL, as far as that goes with no GPU. It needs NVIDIA's wheel."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvbaton.transfer.links import libnccl

from . import nccl_standin as standin

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel():
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not spec:
        pytest.skip("needs nvidia-nccl-cu13")
    return Path(next(iter(spec.submodule_search_locations)))


def kind(ctype):
    """All that a calling convention makes of a type."""
    is_pointer = issubclass(ctype, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p)
    return -1 if is_pointer else ctypes.sizeof(ctype)


def claims(prototypes, config, unique_id, numbers):
    """C++ expressions that are true if these are right."""
    yield f"sizeof(ncclUniqueId) == {ctypes.sizeof(unique_id)}"
    yield f"offsetof(ncclConfig_t, splitShare) == {ctypes.sizeof(config)}"  # the next field
    for name, _ in config._fields_:
        field = getattr(config, name)
        yield f"offsetof(ncclConfig_t, {name}) == {field.offset} && sizeof(ncclConfig_t::{name}) == {field.size}"
    for name, types in prototypes.items():
        yield f"std::is_same_v<decltype(kinds({name})), Kinds<{', '.join(str(kind(each)) for each in types)}>>"
    for name, value in numbers.items():
        yield f"{name} == {value}"


def test_the_binding_and_the_stand_in_agree_with_the_header(wheel, tmp_path):
    names = ["ncclSuccess", "ncclInProgress", "ncclSum", "ncclUint8", "ncclFloat16", "ncclFloat32", "ncclBfloat16"]
    names += ["NCCL_API_MAGIC", "NCCL_CONFIG_UNDEF_INT"]
    floats = [libnccl._DATATYPES[dtype] for dtype in (torch.float16, torch.float32, torch.bfloat16)]
    ours = [libnccl._SUCCESS, libnccl._IN_PROGRESS, libnccl._SUM, libnccl._UINT8, *floats]
    ours += [libnccl._CONFIG_MAGIC, libnccl._UNDEFINED]
    theirs = [standin.SUCCESS, standin.IN_PROGRESS, standin.SUM, *standin.DTYPES, standin.MAGIC, standin.UNDEFINED]
    checks = [
        *claims(libnccl._SIGNATURES, libnccl._Config, libnccl._UniqueId, dict(zip(names, ours, strict=True))),
        *claims(standin.PROTOTYPES, standin.Config, standin.UniqueId, dict(zip(names, theirs, strict=True))),
    ]
    # The header wants only this of CUDA's.
    (tmp_path / "cuda_runtime.h").write_text("#include <stddef.h>\ntypedef struct CUstream_st* cudaStream_t;\n")
    (tmp_path / "cuda_fp16.h").touch()
    source = """
        #include <type_traits>
        #include <nccl.h>
        template <int...> struct Kinds {};
        template <class T> constexpr int kind = std::is_pointer_v<T> ? -1 : int(sizeof(T));
        template <class R, class... A> Kinds<kind<R>, kind<A>...> kinds(R (*)(A...));
    """
    source += "".join(f'static_assert(({check}), "{check}");\n' for check in checks)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{tmp_path}", f"-I{wheel / 'include'}", "-xc++", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


def with_the_real_library():
    """Run in a process of its own, since NCCL keeps its settings and its listener for good."""
    import psutil

    from kvbaton.transfer.links import nccl

    for status, text in standin.TEXTS.items():
        with pytest.raises(libnccl.NcclError, match=text.decode()):
            libnccl._check(status)
    unique_id = nccl._agree_on_id("127.0.0.1", 0, lambda own: [own])
    assert len(unique_id) == 128 and any(unique_id)
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening] == ["127.0.0.1"]
    with pytest.raises(libnccl.NcclError, match="cuda error"):
        libnccl.Comm(unique_id, 0, size=1, blocking=False)


def test_the_real_library_loads_listens_where_it_is_told_and_reports_errors(wheel):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    environment |= {"LD_LIBRARY_PATH": str(wheel / "lib"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", f"from {__name__} import *; with_the_real_library()"]
    root = Path(__file__).parents[3]
    ran = subprocess.run(command, cwd=root, env=environment, text=True, capture_output=True, check=False)
    assert ran.returncode == 0, ran.stderr
