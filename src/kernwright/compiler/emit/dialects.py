"""What differs between C++, CUDA and HIP source."""

from __future__ import annotations

from dataclasses import dataclass

from kernwright.machine import Kind


@dataclass(frozen=True)
class Dialect:
    """`includes` maps each header to the words that call for it, or to none where it is always needed."""

    kind: Kind
    language: str
    inline: str
    includes: dict[str, tuple[str, ...]]
    preludes: tuple[str, ...]
    tuned_preludes: tuple[str, ...]

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    def runtime(self, name: str) -> str:
        """A name of the GPU runtime, such as `cudaStream_t` for "Stream_t"."""
        return self.kind + name


_STANDARD: dict[str, tuple[str, ...]] = {
    "algorithm": ("std::min", "std::max", "std::sort"),
    "cmath": (),
    "cstddef": (),
    "cstdint": (),
    "cstdio": (),
    "cstdlib": (),
    "cstring": ("memcpy",),
    "numeric": ("std::gcd",),
    "type_traits": (),
    "utility": ("std::index_sequence",),
}
_SORTS_ON_GPU = ("sort.h", "sort_gpu.h", "select_gpu.h", "groups.h")
_ON_DEVICE = "__device__ __forceinline__"

DIALECTS: dict[Kind, Dialect] = {
    "cpu": Dialect(
        "cpu",
        "C++",
        "inline __attribute__((always_inline))",
        {**_STANDARD, "omp.h": ("omp_get_max_threads", "omp_get_thread_num"), "sys/auxv.h": ("getauxval",)},
        ("entry.h", "cpu.h", "fp8.h", "scalar.h", "sort.h", "sort_cpu.h", "select_cpu.h"),
        ("vector.h", "vector_math.h", "vector_memory.h", "vector_reduce.h", "dots.h"),
    ),
    "cuda": Dialect(
        "cuda",
        "CUDA",
        _ON_DEVICE,
        {
            "cuda_runtime.h": (),
            "cuda.h": ("CUtensorMap",),
            "cuda_fp16.h": ("__half",),
            "cuda_bf16.h": ("__nv_bfloat16",),
            **_STANDARD,
        },
        ("entry.h", "bits.h", "cuda.h", "fp8.h", "gpu.h", "scalar.h", *_SORTS_ON_GPU),
        (
            "gpu_memory.h",
            "gpu_reduce.h",
            "tiles.h",
            "mma.h",
            "hopper.h",
            "matmul.h",
            "packed.h",
            "convolution_hopper.h",
        ),
    ),
    "hip": Dialect(
        "hip",
        "HIP",
        _ON_DEVICE,
        {
            "hip/hip_runtime.h": (),
            "hip/hip_fp16.h": ("__half",),
            "hip/hip_bfloat16.h": ("hip_bfloat16",),
            **_STANDARD,
        },
        ("entry.h", "bits.h", "hip.h", "fp8.h", "gpu.h", "scalar.h", *_SORTS_ON_GPU),
        ("gpu_memory.h", "gpu_reduce.h", "tiles.h", "amd_matrix.h", "matmul.h", "packed.h"),
    ),
}
