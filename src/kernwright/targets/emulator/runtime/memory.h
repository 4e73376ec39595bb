// Shared arrays and device allocations, and the checks of each access to them.
#pragma once

namespace kwemu {
namespace {

constexpr unsigned char poison = 0xff;  // NaN in every floating type, and -1
constexpr size_t granule = 32 << 10;    // every shared array has at least this much guard on each side
constexpr size_t arena_bytes = size_t(1) << 28;
constexpr size_t most_dynamic_shared = 227 << 10;  // of any chip
constexpr size_t allocation_guard = 4096;

struct Access {
  uint64_t time : 52, thread : 11, is_volatile : 1;
};

struct History {
  Access write, first_read, last_read;
};

struct SharedArray {
  const char* name;
  char* begin;
  size_t bytes;
  History* history;  // by byte; wider accesses use every `stride`th
  size_t stride;
  uint64_t block;  // the last that used it
  SharedArray* next_global;
};

char* arena;
size_t arena_span, arena_used;
SharedArray* owners[arena_bytes / granule];
SharedArray *dynamic_array, *global_arrays;
size_t static_shared_used;

SharedArray* make_shared_array(const char* name, size_t bytes) {
  if (!arena) arena = reserve(arena_bytes), arena_span = arena_bytes;
  size_t span = (bytes + granule - 1) / granule * granule + 2 * granule;
  if (arena_used + span > arena_bytes) fault("shared memory `%s` of %zu bytes is too large", name, bytes);
  auto* array = static_cast<SharedArray*>(malloc(sizeof(SharedArray)));
  *array = {name, arena + arena_used + granule, bytes, static_cast<History*>(calloc(bytes + 1, sizeof(History))), 4, 0, nullptr};
  set_accessible(arena + arena_used, span, false);
  set_accessible(array->begin, bytes, true);
  for (; span; span -= granule, arena_used += granule) owners[arena_used / granule] = array;
  return array;
}

void begin_block_memory() {
  ++block_serial;
  static_shared_used = 0;
  if (dynamic_array) memset(dynamic_array->begin, poison, dynamic_array->bytes);
  for (SharedArray* array = global_arrays; array; array = array->next_global) memset(array->begin, poison, array->bytes);
}

void size_dynamic_shared(size_t bytes) {
  if (!dynamic_array) dynamic_array = make_shared_array("extern __shared__", most_dynamic_shared);
  set_accessible(dynamic_array->begin, most_dynamic_shared, false);
  set_accessible(dynamic_array->begin, dynamic_array->bytes = bytes, true);
}

inline bool races_with(Access earlier, bool is_volatile) {
  if (earlier.time < barrier_time || earlier.thread == current->id) return false;
  if (earlier.is_volatile && is_volatile) return false;
  if (earlier.time < current->warp_sync_time && earlier.thread >> lane_shift == current->id >> lane_shift) return false;
  // The first fence after the access published it. One that is no longer kept may have been early enough.
  const Thread& other = threads[earlier.thread];
  uint64_t published = ~uint64_t(0), back = 1;
  for (; back <= kept_fences && other.fence_times[(other.fences - back) % kept_fences] > earlier.time; ++back)
    published = other.fence_times[(other.fences - back) % kept_fences];
  return back <= kept_fences && published > current->acquire_time;
}

[[noreturn]] void report_race(const SharedArray& array, size_t offset, int writer, int reader) {
  fault("missing barrier: thread %d writes byte %zu of shared `%s` and thread %d reads it, with no barrier between", writer,
        offset, array.name, reader);
}

// A hook runs before its write. One that races with a read is harmless if it changes nothing.
struct {
  const SharedArray* array;
  size_t offset, bytes;
  int reader;
  char before[4];
} pending_write;

inline void settle_pending_write() {
  if (!pending_write.array) return;
  if (memcmp(pending_write.array->begin + pending_write.offset, pending_write.before, pending_write.bytes))
    report_race(*pending_write.array, pending_write.offset, current->id, pending_write.reader);
  pending_write.array = nullptr;
}

inline SharedArray& shared_bounds(const char* address, size_t bytes, const char* verb) {
  SharedArray* array = owners[(address - arena) / granule];
  if (!array) fault("out-of-bounds %s far beyond a shared array", verb);
  size_t offset = address - array->begin;
  if (offset > array->bytes || bytes > array->bytes - offset)
    fault("out-of-bounds %s of %zu bytes at byte %td of shared `%s`, which has %zu", verb, bytes, ptrdiff_t(offset), array->name,
          array->bytes);
  return *array;
}

void check_shared(const char* address, size_t bytes, bool write, bool is_volatile) {
  // A copy's write is announced before its read, and happens after both.
  if (write) settle_pending_write();
  SharedArray& array = shared_bounds(address, bytes, write ? "write" : "read");
  size_t start = address - array.begin;
  while ((bytes | start) & (array.stride - 1)) array.stride /= 2;
  Access access = {now, unsigned(current->id), is_volatile};
  for (size_t offset = start; offset < start + bytes; offset += array.stride) {
    History& history = array.history[offset];
    if (write) {
      Access read = races_with(history.last_read, is_volatile) ? history.last_read : history.first_read;
      if (!pending_write.array && races_with(read, is_volatile)) {
        pending_write = {&array, offset, array.stride, int(read.thread), {}};
        memcpy(pending_write.before, array.begin + offset, array.stride);
      }
      history.write = access;
    } else {
      if (races_with(history.write, is_volatile)) report_race(array, offset, history.write.thread, current->id);
      if (history.first_read.time < barrier_time) history.first_read = access;
      history.last_read = access;
    }
  }
}

struct Buffer {
  uintptr_t begin;
  size_t bytes, guard;
  bool is_ours;
  size_t serial = 0;
  bool has_results = false;  // a kernel has written to it
  size_t reach[2] = {0, 0};  // the end of the furthest read, and write
  bool is_on_host = false;
  bool is_stale = false;  // it was written since `digest` was taken
  uint64_t digest = 0;
};

// Counts what may change a kernel's input, but for kernels' writes to device buffers: see repeats.h.
uint64_t changes;
bool host_shares_memory;

Buffer* buffers;  // sorted by address
size_t buffer_count, buffers_made;
pthread_mutex_t device_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

struct Locked {
  Locked() { pthread_mutex_lock(&device_lock); }
  ~Locked() { pthread_mutex_unlock(&device_lock); }
};

inline size_t buffers_up_to(uintptr_t address) {
  if (!buffer_count) return 0;
  size_t low = 0;
  for (size_t count = buffer_count; count > 1; count -= count / 2)  // without a branch to mispredict
    low += buffers[low + count / 2].begin <= address ? count / 2 : 0;
  return low + (buffers[low].begin <= address);
}

void record_allocation(const Buffer&);

void add_buffer(Buffer buffer) {
  buffer.serial = buffers_made++;
  record_allocation(buffer);
  size_t place = buffers_up_to(buffer.begin);
  buffers = static_cast<Buffer*>(realloc(buffers, (buffer_count + 1) * sizeof(Buffer)));
  memmove(buffers + place + 1, buffers + place, (buffer_count++ - place) * sizeof(Buffer));
  buffers[place] = buffer;
}

inline void check_global(uintptr_t address, size_t bytes, bool write, const char* verb) {
  size_t next = buffers_up_to(address);
  const Buffer* missed = nullptr;
  if (next) {
    Buffer& below = buffers[next - 1];
    if (size_t end = address + bytes - below.begin; end <= below.bytes) {
      if (end > below.reach[write]) below.reach[write] = end;
      if (write && kernel_name) below.has_results = below.is_stale = true;
      if (below.is_on_host && kernel_name) host_shares_memory = true;
      return;
    }
    if (address < below.begin + below.bytes + below.guard) missed = &below;
  }
  changes += write;
  if (!missed && next < buffer_count && address + buffers[next].guard >= buffers[next].begin) missed = &buffers[next];
  if (missed)
    fault("out-of-bounds %s of %zu bytes at byte %td of a buffer that has %zu", verb, bytes, ptrdiff_t(address - missed->begin),
          missed->bytes);
}

void record_buffer(const Buffer&);

inline bool is_shared(const volatile void* address) { return uintptr_t(address) - uintptr_t(arena) < arena_span; }

inline void check_access(const void* address, size_t bytes, bool write, bool is_volatile = false) {
  if (!on_fiber() || is_on_stack(address)) return;
  if (is_shared(address)) check_shared(static_cast<const char*>(address), bytes, write, is_volatile);
  else check_global(uintptr_t(address), bytes, write, write ? "write" : "read");
}

// Volatile shared memory is how code written for lock-step warps talks, so its accesses go in lock step.
inline __attribute__((always_inline)) void check_volatile(const void* address, size_t bytes, bool write) {
  if (!on_fiber() || is_on_stack(address)) return;
  if (is_shared(address)) {
    count_poll();
    wait_for_warp(0, 0, __builtin_frame_address(0));
    current->acquire_time = ++now;
  } else if (!write) {
    let_others_run();
  }
  check_access(address, bytes, write, true);
}

}  // namespace

void* static_shared(const char* name, size_t bytes) { return make_shared_array(name, bytes)->begin; }

void* dynamic_shared() {
  if (!dynamic_array) size_dynamic_shared(0);
  return dynamic_array->begin;
}

bool use_shared(const volatile void* address) {
  SharedArray& array = *owners[(uintptr_t(address) - uintptr_t(arena)) / granule];
  if (!kernel_name) {  // declared outside any function
    array.next_global = global_arrays;
    global_arrays = &array;
  } else if (array.block != block_serial) {
    array.block = block_serial;
    memset(array.begin, poison, array.bytes);
    static_shared_used += array.bytes;
    // CUDA gives more than 48 KB to dynamic shared memory alone.
    const bool is_static = !configuration.hip && static_shared_used > 48 << 10;
    size_t total = static_shared_used + (is_static ? 0 : configuration.dynamic_bytes);
    size_t limit = is_static ? 48 << 10 : configuration.most_shared;
    if (total > limit) fault("%zu bytes of shared memory with `%s`, and the limit is %zu", total, array.name, limit);
  }
  return true;
}

static void check_atomic(const volatile void* address, size_t bytes) {
  if (uintptr_t(address) % bytes) fault("misaligned atomic of %zu bytes at address %p", bytes, address);
  current->acquire_time = ++now;
  const char* plain = static_cast<const char*>(const_cast<const void*>(address));
  if (!is_shared(address)) {
    check_global(uintptr_t(address), bytes, false, "atomic");
    return check_global(uintptr_t(address), bytes, true, "atomic");
  }
  // Atomics leave no history, but they too need a barrier after the write that initializes them.
  SharedArray& array = shared_bounds(plain, bytes, "atomic");
  Access write = array.history[plain - array.begin].write;
  if (races_with(write, true)) report_race(array, plain - array.begin, write.thread, current->id);
}

void poll(const volatile void* address, size_t bytes) {
  if (!on_fiber()) return;
  let_others_run();
  check_atomic(address, bytes);
}

void check_copy(const void* pointer, size_t bytes, bool write) {
  if (!bytes) return;
  if (on_fiber()) return check_access(pointer, bytes, write);
  Locked locked;
  if (size_t next = buffers_up_to(uintptr_t(pointer)); write) {
    ++changes;
    if (next) buffers[next - 1].digest = 0;
  }
  check_global(uintptr_t(pointer), bytes, write, write ? "copy" : "copy source");
}

void* allocate(size_t bytes, bool is_on_host) {
  void* memory;
  if (bytes > size_t(1) << 40 || posix_memalign(&memory, 256, bytes + 2 * allocation_guard)) return nullptr;
  char* begin = static_cast<char*>(memory) + allocation_guard;
  memset(begin, poison, bytes);
  set_accessible(memory, allocation_guard, false);
  set_accessible(begin + bytes, allocation_guard, false);
  Locked locked;
  ++changes;
  add_buffer({uintptr_t(begin), bytes, allocation_guard, true, 0, false, {}, is_on_host});
  return begin;
}

bool release(void* pointer) {
  Locked locked;
  size_t next = buffers_up_to(uintptr_t(pointer));
  if (!next || buffers[next - 1].begin != uintptr_t(pointer) || !buffers[next - 1].is_ours) return false;
  record_buffer(buffers[next - 1]);
  ++changes;
  memmove(buffers + next - 1, buffers + next, (buffer_count-- - next) * sizeof(Buffer));
  free(static_cast<char*>(pointer) - allocation_guard);
  return true;
}

}  // namespace kwemu

KW_EXPORT size_t kernwright_emulator_reach(const void* buffer, int write) {
  size_t next = kwemu::buffers_up_to(uintptr_t(buffer));
  return next ? kwemu::buffers[next - 1].reach[write != 0] : 0;
}

KW_EXPORT void kernwright_emulator_watch(const void* buffer, size_t bytes, size_t guard) {
  using namespace kwemu;
  Locked locked;
  if (buffer) return add_buffer({uintptr_t(buffer), bytes, guard, false});
  size_t kept = 0;
  for (size_t i = 0; i < buffer_count; ++i)
    if (buffers[i].is_ours) buffers[kept++] = buffers[i];
  buffer_count = kept;
}
