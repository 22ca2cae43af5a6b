"""Loads FBGEMM so that it uses its vector kernels. Import this before fbgemm_gpu or torchrec.

torch 2.14 exports two copies of cpuinfo's flags and fills in only libtorch's. FBGEMM would bind to
the other, find no AVX2, and run its reference loops, which are several times slower.
"""

import ctypes
from pathlib import Path

import torch

ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"), ctypes.RTLD_GLOBAL)

import fbgemm_gpu  # noqa: E402

if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
    _library = ctypes.CDLL(str(Path(fbgemm_gpu.__file__).parent / "fbgemm.so"))
    _library.cpuinfo_initialize()
    _has_avx2 = _library._ZN6fbgemm20fbgemmHasAvx2SupportEv
    _has_avx2.restype = ctypes.c_bool
    assert _has_avx2(), "FBGEMM does not see this CPU's AVX2, so it would be no fair peer"
