// On request, writes down what kernels computed, so that two programs can be compared whatever they print.
// An entry is made for each copy out of a buffer that a kernel wrote to, and when such a buffer's life ends.
// It is three 64-bit words (bytes, digest, bytes that follow) and the data, while there is room for it.
#pragma once

namespace kwemu {
namespace {

FILE* record_file;
size_t record_room = size_t(128) << 20;

// Every allocation so far, the newest first. A buffer may outlive one that it points to.
struct Allocation {
  uintptr_t begin;
  size_t bytes, serial;
  Allocation* older;
}* allocations;
uintptr_t lowest_address = UINTPTR_MAX, highest_address;

void record_allocation(const Buffer& buffer) {
  if (!record_file) return;
  allocations = new Allocation{buffer.begin, buffer.bytes, buffer.serial, allocations};
  if (buffer.begin < lowest_address) lowest_address = buffer.begin;
  if (buffer.begin + buffer.bytes > highest_address) highest_address = buffer.begin + buffer.bytes;
}

// Addresses differ from run to run, so a pointer is written as its buffer's number and its offset there.
uint64_t without_address(uint64_t word) {
  if (word < lowest_address || word > highest_address) return word;
  for (const Allocation* each = allocations; each; each = each->older)
    if (word - each->begin <= each->bytes) return (0xadd000 + each->serial) << 40 | (word - each->begin);
  return word;
}

void record(const void* from, size_t bytes) {
  auto* data = static_cast<uint64_t*>(memcpy(malloc(bytes + 1), from, bytes));
  for (size_t word = 0; word < bytes / 8; ++word) data[word] = without_address(data[word]);
  uint64_t header[3] = {bytes, digest_of(data, bytes), bytes <= record_room ? bytes : 0};
  record_room -= header[2];
  fwrite(header, sizeof header, 1, record_file);
  fwrite(data, 1, header[2], record_file);
  free(data);
}

void record_buffer(const Buffer& buffer) {
  if (record_file && buffer.has_results) record(reinterpret_cast<void*>(buffer.begin), buffer.bytes);
}

void record_remaining() {
  // In the order of their allocation: addresses differ from run to run.
  for (size_t serial = 0; serial < buffers_made; ++serial)
    for (size_t i = 0; i < buffer_count; ++i)
      if (buffers[i].serial == serial) record_buffer(buffers[i]);
}

}  // namespace

uint64_t digest_of(const void* data, size_t bytes, uint64_t seed) {
  uint64_t digest = bytes + seed;
  for (size_t offset = 0; offset < bytes; offset += 8) {
    uint64_t word = 0;
    if (bytes - offset >= 8) memcpy(&word, static_cast<const char*>(data) + offset, 8);
    else memcpy(&word, static_cast<const char*>(data) + offset, bytes - offset);
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    digest ^= digest >> 32;
  }
  return digest;
}

void record_copy(const void* from, size_t bytes, bool is_symbol) {
  if (!record_file) return;
  Locked locked;
  size_t next = buffers_up_to(uintptr_t(from));
  if (is_symbol || (next && buffers[next - 1].has_results && uintptr_t(from) - buffers[next - 1].begin < buffers[next - 1].bytes))
    record(from, bytes);
}

}  // namespace kwemu

// The `order` of threads is shuffled (0), ascending (1) or descending (2).
KW_EXPORT void kernwright_emulator_record(const char* path, unsigned order) {
  kwemu::record_file = fopen(path, "wb");
  if (!kwemu::record_file) kwemu::fault("cannot write %s: %s", path, strerror(errno));
  kwemu::fixed_order = order == 1 ? 0 : order == 2 ? 3 : -1;
  atexit(kwemu::record_remaining);
}
