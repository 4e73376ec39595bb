"""`kw_mark`, which a timed copy of a source calls between its steps. It appends their times to a file."""

from __future__ import annotations

import json

from kernwright.compiler.emit.routine import Context
from kernwright.compiler.passes.step_work import outermost

_ON_A_CPU = """\
#include <chrono>

static void kw_mark(int step, void*) {
  static std::chrono::steady_clock::time_point marks[COUNT + 1];
  marks[step] = std::chrono::steady_clock::now();
  if (std::FILE* file = step == COUNT ? std::fopen(PATH, "a") : nullptr) {
    for (int n = 0; n < COUNT; ++n)
      std::fprintf(file, "%g ", std::chrono::duration<double, std::milli>(marks[n + 1] - marks[n]).count());
    std::fprintf(file, "\\n");
    std::fclose(file);
  }
}"""

# A call must not wait for the device, so it writes the times of the call before it.
_ON_A_GPU = """\
static void kw_mark(int step, void* stream) {
  static gpuEvent_t marks[COUNT + 1];
  const bool has_ended = step == 0 && marks[COUNT] && gpuEventSynchronize(marks[COUNT]) == gpuSuccess;
  if (std::FILE* file = has_ended ? std::fopen(PATH, "a") : nullptr) {
    for (int n = 0; n < COUNT; ++n) {
      float ms = 0;
      (void)gpuEventElapsedTime(&ms, marks[n], marks[n + 1]);
      std::fprintf(file, "%g ", ms);
    }
    std::fprintf(file, "\\n");
    std::fclose(file);
  }
  if (!marks[step]) (void)gpuEventCreate(&marks[step]);
  (void)gpuEventRecord(marks[step], static_cast<gpuStream_t>(stream));
}"""


def mark_function(context: Context) -> str:
    count = len(list(outermost(context.program.steps)))
    text = _ON_A_GPU.replace("gpu", context.target.kind) if context.dialect.is_gpu else _ON_A_CPU
    return text.replace("COUNT", str(count)).replace(
        "PATH", json.dumps(context.times_file, ensure_ascii=False)
    )
