"""The helpers of `preludes/packed.h`, which turn packed weights into the words that tensor cores take."""

from __future__ import annotations

from kernwright.compiler.ir.atoms import Operation

WORD_OF, FIELD_VALUE, RAISED_FIELDS = (
    Operation(n, n, 0) for n in ("word_of", "field_value", "raised_fields")
)
HALF_PAIR, BYTE_QUAD, STORE_CHUNK = (Operation(n, n, 0) for n in ("half_pair", "byte_quad", "store_chunk"))
BYTE_PLANE, LOOK_UP_BYTES, WITH_SIGNS, JOINED_PLANES = (
    Operation(n, n, 0) for n in ("byte_plane", "look_up_bytes", "with_signs", "joined_planes")
)
# On a CPU, in `preludes/vector_memory.h`.
LOOK_UP = Operation("look_up", "look_up", 0)
FILL_FRAGMENT = Operation("fill_fragment", "fill_fragment", 0)
# By the primitive that each does to both halves of a word.
ON_PAIRS = {op: Operation(f"pair_{op}", f"pair_{op}", 0) for op in ("add", "sub", "mul", "multiply_add")}
