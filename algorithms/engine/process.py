"""Settings for a process that trains."""

import ctypes
import platform
from functools import cache
from typing import Any

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def keep_freed_memory() -> None:
    """Let each step reuse the last one's memory. This holds for the whole process, for good.

    By default glibc hands large blocks back to the system, and each step then pays a page fault
    for every 4 KB of its maps. Other C libraries are left as they are.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(M_MMAP_MAX, 0)
        library.mallopt(M_TRIM_THRESHOLD, 2**30)


def choose_matrix_products(large: bool) -> None:
    """On an AMD processor MKL leaves AVX-512 unused, and oneDNN is twice as fast.

    That holds for `large` products, such as a convolution's. PyTorch hands them to oneDNN only
    if it may round to bfloat16, which oneDNN does with AMX alone. So they stay in float32.
    """
    _MATMUL.fp32_precision = "bf16" if large and _onednn_is_exact() else "none"


@cache
def _onednn_is_exact() -> bool:
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    _MATMUL.fp32_precision = "bf16"
    fine = torch.full((4, 256, 256), 1 + 2**-14, dtype=torch.float32)  # 1 in bfloat16
    return torch.equal(fine.bmm(torch.eye(256, dtype=torch.float32).repeat(4, 1, 1)), fine)
