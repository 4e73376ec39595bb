// Calls the solve_ex of one kernel after another, from a table that sequence.py writes.
#include <cstdint>
#include <utility>

namespace {

constexpr int MOST_ARGUMENTS = 256;

// Each argument is a pointer or an integer. The C ABIs of Linux on x86-64 and ARM64 give either a word of its
// own, and let a function ignore any that follow its last.
template <std::size_t... I>
int call(int64_t function, const int64_t* words, std::index_sequence<I...>) {
  return reinterpret_cast<int (*)(decltype(I, int64_t())...)>(function)(words[I]...);
}

}  // namespace

// A row of the table is a function, a count, and for each argument the number of a root and an offset from it.
// Gives 0, or 256 times the number of the row that failed plus its status.
extern "C" int launch(const int64_t* table, int rows, const int64_t* roots) {
  int64_t words[MOST_ARGUMENTS] = {};
  for (int row = 0; row < rows; ++row) {
    const int64_t function = *table++, count = *table++;
    for (int i = 0; i < count; ++i, table += 2) words[i] = roots[table[0]] + table[1];
    if (const int status = call(function, words, std::make_index_sequence<MOST_ARGUMENTS>()))
      return 256 * row + status;
  }
  return 0;
}
