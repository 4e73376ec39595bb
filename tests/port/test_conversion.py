"""What the text becomes, and what is found in it. Nothing is compiled here but a probe."""

import json
import os

import pytest

from kernwright.errors import BadInput, Unsupported
from kernwright.port.conversion import convert
from kernwright.port.project import Flags, read_project
from kernwright.port.rendering import render_tree, render_whole
from kernwright.port.tables import hipify_table, knowledge_table, torch_table
from kernwright.targets import TargetOptions, resolve
from kernwright.targets.toolchains import gpu_compiler

RUNTIME = "#include <cuda_runtime.h>\n"


def conversion_of(folder, text, tables=(), hipcc=None):
    (folder / "k.cu").write_bytes(text if isinstance(text, bytes) else text.encode())
    project = read_project([folder / "k.cu"], Flags(), None, folder / "out")
    return convert(project, [*tables, torch_table()], hipcc, resolve(TargetOptions("hip", "gfx906")))


def ported(conversion):
    return render_tree(conversion, next(iter(conversion.project.units))).contents["kernel.hip"]


def test_a_macro_may_name_a_header(tmp_path):
    (tmp_path / "first.h").write_text("#define QUOTED(name) #name\n")
    (tmp_path / "second.h").write_text("cudaError_t status;\n")
    text = '#define FIRST "first.h"\n#include FIRST\n#include QUOTED(second.h)  // last\n'
    text += "#define C <cmath>\n#include C\n"
    conversion = conversion_of(tmp_path, text)
    tree = render_tree(conversion, None).contents
    assert tree["second.h"] == b"hipError_t status;\n"
    assert b'#include "second.h"  // last\n#define C <cmath>\n#include C\n' in tree["k.hip"]
    assert b"hipError_t status;" in render_whole(conversion, list(conversion.project.units))
    (tmp_path / "twice.h").write_text("#include WHICH\n#undef WHICH\n")
    twice = "".join(f'#define WHICH "{name}.h"\n#include "twice.h"\n' for name in ("first", "second"))
    with pytest.raises(Unsupported, match=r"twice\.h:1 names both"):
        conversion_of(tmp_path, twice)


def test_only_uses_of_cuda_change(tmp_path):
    text = """#include "cuda_runtime.h"
#define cudaCheck(call)   call   // cudaFree
enum Mode { cudaFast, CUDA_SLOW = 2 };
struct Pool { void cudaMemset(); };
static float *first, *cudaSecond;
int cudaHelper(int PATCH_LEVEL) { cudaError_t cudaError = @cudaSuccess; return cudaError + PATCH_LEVEL; }
@cudaError run(Pool* cudaPool, int flags) {
    puts("cudaMalloc failed"); /* cudaMalloc */
    cudaPool->cudaMemset();
    if (flags & @cudaStreamNonBlocking) return @cudaFree(cudaSecond);
    else cudaCheck( ::@cudaDeviceSynchronize () );
}
""".replace("cudaError_t", "@cudaError_t")
    conversion = conversion_of(tmp_path, text.replace("@", ""))
    expected = text.replace("@cudaError ", "hipError_t ").replace("@cuda", "hip")
    assert ported(conversion).decode() == expected.replace('"cuda_runtime.h"', "<hip/hip_runtime.h>")
    assert conversion.unresolved(None) == ([], [])


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [("显存 cudaFree", "gbk"), ("表を解放", "shift_jis"), ("größe", "latin-1"), ("é", "utf-8-sig")],
)
def test_bytes_and_line_ends_survive(tmp_path, comment, encoding):
    text = f"// {comment}\r\n#include <stdio.h>\r\nvoid f(void* p) {{ cudaFree(p); }}\r\n"
    expected = text.replace("#include", "#include <hip/hip_runtime.h>\r\n#include").replace(
        "cudaFree(", "hipFree("
    )
    assert ported(conversion_of(tmp_path, text.encode(encoding))) == expected.encode(encoding)


def test_utf16_is_refused_as_a_compiler_would(tmp_path):
    with pytest.raises(BadInput, match="UTF-16"):
        conversion_of(tmp_path, RUNTIME.encode("utf-16"))


KERNEL = "__global__ void k(float* x) {{\n{}\n}}\nvoid go() {{ k<<<1, 128>>>(0); }}"


@pytest.mark.parametrize(
    ("text", "kind", "is_repaired"),
    [
        (KERNEL.format("*x = __shfl_xor_sync(0xffffffff, *x, 1);"), "warp_size", True),
        (KERNEL.format("*x = __ballot_sync(~0u, 1);"), "warp_size", True),
        (KERNEL.format("x[threadIdx.x % 32] = 0;"), "warp_size", True),
        (KERNEL.format("int t = threadIdx.x; x[t >> 5] = 0;"), "warp_size", True),
        (KERNEL.format("x[threadIdx.x & 0x1f] = 0;"), "warp_size", True),
        (KERNEL.format("for (int o = 16; o; o >>= 1)\n *x += __shfl_down(*x, o);"), "warp_size", True),
        ("__global__ void k(int* x) { *x = __any(1); }\nvoid go() { k<<<1, 16>>>(0); }", "warp_size", False),
        (KERNEL.format('asm volatile("mov.u32 %0, %%smid;" : "=f"(*x));'), "inline_ptx", False),
        ("__global__ void k() {}\nvoid go() { dim3 b(32, 32); k<<<1, b>>>(); }", "launch_bounds", True),
        ("__global__ void k() {}\nvoid go() { int b = 64; b *= 8; k<<<1, b>>>(); }", "launch_bounds", True),
        (KERNEL.format("#if __CUDA_ARCH__ >= 800\n#endif"), "cuda_arch", False),
        (KERNEL.format("#ifdef __CUDA_ARCH__\n#endif"), "cuda_arch", True),
        (KERNEL.format("nvcuda::wmma::fill_fragment(f, 0);"), "wmma", False),
        (
            KERNEL.format("volatile float* s = x; int t = 0; s[t] += s[t + 2]; s[t] += s[t + 1];"),
            "warp_synchronous",
            False,
        ),
        (
            "#define T 128\n__global__ void k() { __shared__ int a[T][T + 1]; }\nint f() { k<<<1, 1>>>(); }",
            "shared_memory",
            False,
        ),
        ("__global__ void k() {}\nvoid go() { k<<<1, 1, 96 * 1024>>>(); }", "shared_memory", False),
        (
            "template <class, int> __global__ void k() {}\nvoid go() { k<float, 4><<<1, 1>>>(); }",
            "launch_syntax",
            True,
        ),
        ("\n// calls cudaMalloc", "name_in_text", True),
    ],
)
def test_a_hazard_is_found_on_its_line(tmp_path, text, kind, is_repaired):
    (hazard,) = [hazard for hazard in conversion_of(tmp_path, text).hazards if hazard.line == 2]
    assert (hazard.kind, hazard.file, bool(hazard.repair)) == (kind, "k.cu", is_repaired)
    assert hazard.remedy


def test_plain_code_has_no_hazards(tmp_path):
    text = """constexpr int Threads = 2 * 128;
__global__ void sum(float* x, int n) {
    __shared__ float s[Threads];
    int t = threadIdx.x;
    s[t] = x[t + n / 32];
    for (int step = 16; step; step /= 2) { __syncthreads(); if (t < step) s[t] += s[t + step]; }
}
void go(float* x) { dim3 block(Threads); sum<<<1, block>>>(x, 1); }"""
    assert conversion_of(tmp_path, text).hazards == []


def test_the_hosts_warp_size_follows_the_kernels(tmp_path):
    text = "__device__ int f() { return warpSize; }\nint g() { cudaDeviceProp p; return p.warpSize; }"
    assert b"return 32 /* p.warpSize" in ported(conversion_of(tmp_path, text))


def test_a_knowledge_folder_comes_first(tmp_path):
    (tmp_path / "kb").mkdir()
    (tmp_path / "kb/api.md").write_text(
        "# API\n\n| **CUDA** | A | D | **HIP** | Notes |\n|---|---|---|---|---|\n"
        "| `cudaFree()` | | | `hipFreeSlowly()` | DTK only |\n| `cudaOdd` | | | N/A | |\n"
    )
    (tmp_path / "kb/more.csv").write_text("hip,cuda\nhipOwn,cudaOwn\n")
    (tmp_path / "kb/types.md").write_text("| Type | Name |\n|---|---|\n| void | nothing |\n")
    table = knowledge_table(tmp_path / "kb")
    assert table.keys() == {"cudaFree", "cudaOwn"}
    conversion = conversion_of(tmp_path, "void f() { cudaFree(0); cudaOwn(); cudaOdd(); }", [table])
    free, own = conversion.renamings
    assert (free.hip, own.hip) == ("hipFreeSlowly", "hipOwn")
    assert free.evidence.endswith("api.md:5")
    assert "DTK only" in free.caveat
    assert [item.symbol for item in conversion.unresolved(None)[0]] == ["cudaOdd"]


@pytest.mark.needs("hipcc")
def test_the_toolkit_is_evidence_and_a_similar_name_is_not(tmp_path):
    text = "void f() {\ncudaExtGetLinkTypeAndHopCount();\ncublasFrobnicate();\ncublasSgemm();\n__trap(); }"
    conversion = conversion_of(tmp_path, text, hipcc=gpu_compiler("hipcc"))
    declared = conversion.renamings[0]
    assert declared.hip == "hipExtGetLinkTypeAndHopCount"
    file, line = declared.evidence.removeprefix("declared at ").split(":")
    with open(file, encoding="utf-8") as header:  # noqa: PTH123
        assert declared.hip in header.readlines()[int(line) - 1]
    invented, lacking = conversion.unresolved(None)[0]
    assert (invented.kind, invented.line) == ("no_evidence", 3)
    assert invented.tried == ("hipblasFrobnicate", "rocblas_frobnicate")
    assert (lacking.kind, lacking.symbol) == ("missing_in_toolkit", "cublasSgemm")
    assert b"cublasFrobnicate();\nhipblasSgemm();\n__builtin_trap();" in ported(conversion)


def test_an_installed_hipify_is_reviewed_like_a_table(tmp_path, monkeypatch):
    tool = tmp_path / "bin/hipify-perl"
    tool.parent.mkdir()
    tool.write_text(
        "#!/bin/sh\necho 'one warning' >&2\necho '#include \"hip/hip_runtime.h\"'\nsed s/cuda/hip/g \"$1\"\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    text = f"{RUNTIME}int cudaMine;\nvoid f() {{ cudaRare(cudaMine); }} // cudaRare"
    table, log = hipify_table(conversion_of(tmp_path, text).project, None)
    conversion = conversion_of(tmp_path, text, [table])
    assert "one warning" in log
    assert ported(conversion).endswith(b"hipRare(cudaMine); } // cudaRare")
    assert conversion.renamings[-1].evidence == "hipify-perl converts it at k.cu:3"


def test_a_compilation_database_gives_files_headers_and_macros(tmp_path):
    for name, text in {
        "src/a.cu": '#include <util.cuh>\n#include "b.cu"\n#include <util.cuh>\nint size = TILE;\n',
        "src/b.cu": "void b() { cudaFree(0); }\n",
        "common/util.cuh": "#pragma once\ncudaStream_t stream;\n",
        "toolkit/cuda_runtime.h": "",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    entry = {
        "directory": str(tmp_path),
        "file": "src/a.cu",
        "command": "nvcc -I common -Itoolkit -DTILE=8 -c src/a.cu",
    }
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    project = read_project([], Flags(), tmp_path / "compile_commands.json", tmp_path / "out")
    conversion = convert(project, [torch_table()], None, resolve(TargetOptions("hip", "gfx906")))
    tree = render_tree(conversion, None).contents
    assert tree.keys() == {"a.hip", "b.hip", "include/util.cuh"}
    assert b'#include "include/util.cuh"\n#include "b.hip"' in tree["a.hip"]
    assert b"#define TILE 8" in tree["a.hip"]
    whole = render_whole(conversion, list(project.units))
    assert (whole.count(b"hipStream_t stream;"), whole.count(b"hipFree(0)")) == (1, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "not CUDA"),
        ("a.cu", b"a\0b c d e f g h", "not a text file"),
        ("db.json", b"[3]", "not a compilation"),
    ],
)
def test_what_is_no_source_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_project([tmp_path / name], Flags(), None, tmp_path / "out")
