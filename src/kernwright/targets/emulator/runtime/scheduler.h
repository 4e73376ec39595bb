// Runs one block. A thread runs until it must wait; warps, and lanes within them, go in an order that
// changes at every barrier and is the same in every run of the program.
#pragma once

namespace kwemu {
namespace {

constexpr int rounds_in_a_turn = 256, tick = 1 << 10;
constexpr uint64_t polls_in_a_slice = 64, most_polls = uint64_t(1) << 27;

uint64_t shuffle_state = 0x9e3779b97f4a7c15;
// With 0 threads go in ascending order, and with 3 in descending order, however wide a warp is.
int fixed_order = -1;
uint64_t polls_before;  // the current thread's turn

uint32_t next_random() {
  shuffle_state = shuffle_state * 6364136223846793005 + 1442695040888963407;
  return shuffle_state >> 33;
}

inline void suspend() { switch_fiber(*current->fiber, host); }

[[noreturn]] void fiber_main() {
  arrive(nullptr, true);
  for (;;) {
    thread_body(thread_closure);
    idle_fibers[fibers_idle++] = current->fiber;
    suspend();
  }
}

inline void select(Thread& thread) {
  current = &thread;
  threadIdx = thread.index;
}

void run_lanes(Warp& warp, Thread* lanes, uint64_t chosen, unsigned order) {
  warp.ready &= ~chosen;
  while (chosen) {
    int lane = order & 1 ? 63 - __builtin_clzll(chosen) : first_lane(chosen);
    chosen &= ~bit(lane);
    select(lanes[lane]);
    polls_before = polls;
    if (!current->fiber) current->fiber = take_fiber(fiber_main);
    switch_fiber(host, *current->fiber);
    settle_pending_write();
    if (launch_refused) return;
  }
}

// Hardware runs the side of a branch that comes first in the code until the other is reached.
bool is_behind(const Thread& a, const Thread& b) {
  if (!a.frame) return a.site < b.site;
  constexpr int deepest = 32;
  void* calls[2][deepest];
  int depth[2] = {0, 0};
  for (int side = 0; side < 2; ++side) {
    void* const* frame = (side ? b : a).frame;
    for (; is_on_stack(frame) && depth[side] < deepest;
         frame = static_cast<void* const*>(frame[0]))
      calls[side][depth[side]++] = frame[1];
  }
  while (depth[0] && depth[1]) {
    void *first = calls[0][--depth[0]], *second = calls[1][--depth[1]];
    if (first != second) return first < second;
  }
  return false;
}

inline bool wait_together(const Thread& a, const Thread& b) {
  return a.mask == b.mask && (a.mask || a.site == b.site);
}

// The lanes of a warp operation that can now complete; 0 if there is none.
uint64_t next_group(const Warp& warp, const Thread* lanes) {
  uint64_t alive = warp.ready | warp.at_warp_operation | warp.at_barrier, best = 0;
  for (uint64_t left = warp.at_warp_operation; left;) {
    const Thread& leader = lanes[first_lane(left)];
    uint64_t group = 0;
    for (uint64_t rest = left; rest; rest &= rest - 1)
      if (wait_together(leader, lanes[first_lane(rest)])) group |= bit(first_lane(rest));
    left &= ~group;
    if (leader.mask && group == (leader.mask & alive)) return group;
    if (!leader.mask && !warp.ready && (!best || is_behind(leader, lanes[first_lane(best)]))) best = group;
  }
  return best;
}

// Returns whether the warp can still go on.
bool run_warp(int index, unsigned order) {
  Warp& warp = warps[index];
  Thread* lanes = threads + (index << lane_shift);
  if (warp.ready) run_lanes(warp, lanes, warp.ready, order);
  for (int round = 0; round < rounds_in_a_turn && !launch_refused; ++round) {
    uint64_t group = next_group(warp, lanes);
    if (!group) {
      if (warp.ready || !warp.at_warp_operation) return warp.ready;
      select(lanes[first_lane(warp.at_warp_operation)]);
      fault("divergent warp operation at line %d: lanes %#llx of its mask %#llx never arrive", current->line,
            (unsigned long long)(current->mask & (warp.at_barrier | warp.at_warp_operation) & ~bit(lane_of(current->id))),
            (unsigned long long)current->mask);
    }
    warp.at_warp_operation &= ~group;
    if (lanes[first_lane(group)].line) {
      warp.released.lanes = group;
      memcpy(warp.released.values, warp.offered, sizeof(uint64_t) << lane_shift);
      ++now;
      for (uint64_t rest = group; rest; rest &= rest - 1) lanes[first_lane(rest)].warp_sync_time = now;
    }
    run_lanes(warp, lanes, group, order);
  }
  return true;
}

// Returns false when every thread has finished.
bool release_barrier(int warp_count) {
  const Thread* waiter = nullptr;
  for (int index = 0; index < warp_count && !waiter; ++index)
    if (warps[index].at_barrier) waiter = &threads[(index << lane_shift) + first_lane(warps[index].at_barrier)];
  if (!waiter) return false;
  for (int id = 0; id < thread_count; ++id) {
    bool waits = warp_of(id).at_barrier & bit(lane_of(id));
#ifdef KW_HIPCC
    // The hardware counts wavefronts, so one that reaches a barrier on two paths passes it twice.
    uint64_t together = warp_of(id).at_barrier;
    if (const Thread& first = threads[id - lane_of(id) + (waits ? first_lane(together) : 0)]; waits && first.site != threads[id].site) {
      select(threads[id]);
      fault("divergent barrier: threads wait at line %d and at line %d, on different paths of one wavefront", first.line, current->line);
    }
#endif
    if (waits ? threads[id].line == waiter->line : !threads[id].reached_end) continue;
    select(threads[id]);
    if (waits) fault("divergent barrier: threads wait at line %d and at line %d", waiter->line, current->line);
    fault("divergent barrier at line %d: thread %d waits there, and thread %d went round it", waiter->line, waiter->id, id);
  }
  for (int index = 0; index < warp_count; ++index) {
    warps[index].ready = warps[index].at_barrier;
    warps[index].at_barrier = 0;
  }
  barrier_result = barrier_votes;
  barrier_votes = 0;
  return true;
}

inline int count_warps() { return (thread_count + configuration.lanes - 1) >> lane_shift; }

void begin_block() {
  for (int index = 0; index < count_warps(); ++index) {
    int left = thread_count - (index << lane_shift), count = left < configuration.lanes ? left : configuration.lanes;
    warps[index].ready = ~uint64_t(0) >> (64 - count);
    warps[index].at_warp_operation = warps[index].at_barrier = 0;
  }
  for (int id = 0; id < thread_count; ++id) {
    threads[id].fiber = nullptr;
    threads[id].reached_end = false;
    threads[id].callers = threads[id].depth = 0;
  }
}

// Returns whether it stopped at a barrier across blocks.
bool run_block() {
  const int warp_count = count_warps();
  barrier_spans_grid = false;
  do {
    if (barrier_spans_grid) return true;
    barrier_time = ++now;
    polls = 0;
    unsigned order = fixed_order < 0 ? next_random() : fixed_order;
    for (bool busy = true; busy;) {
      busy = false;
      for (int turn = 0; turn < warp_count; ++turn) {
        int index = (turn + (order >> 2)) % warp_count;
        busy |= run_warp(order & 2 ? warp_count - 1 - index : index, order);
        if (launch_refused) return false;
      }
    }
  } while (release_barrier(warp_count));
  return false;
}

inline void require_device(const char* what) {
  if (!on_fiber()) fault("%s is called outside a kernel", what);
}

inline void wait_for_warp(uint64_t mask, int line, void* frame) {
  current->line = line;
  current->mask = mask;
  current->frame = static_cast<void* const*>(frame);
  if (frame) current->site = 0;
  for (auto* call = current->frame; !mask && is_on_stack(call); call = static_cast<void* const*>(call[0]))
    current->site = current->site * 0x100000001b3 + uintptr_t(call[1]);
  warp_of(current->id).at_warp_operation |= bit(lane_of(current->id));
  suspend();
}

// Returns whether the thread has had its slice.
bool count_poll() {
  if (++polls > most_polls) fault("endless wait: blocks run one after another, so none can wait for a later one");
  return (fixed_order < 0 ? polls % polls_in_a_slice : (polls - polls_before) % (64 * polls_in_a_slice)) == 0;
}

void let_others_run() {
  if (count_poll()) {
    warp_of(current->id).ready |= bit(lane_of(current->id));
    suspend();
  }
  current->acquire_time = ++now;
}

}  // namespace

int barrier(bool predicate, int line) {
  require_device("a barrier");
  current->line = line;
  barrier_votes += predicate;
  warp_of(current->id).at_barrier |= bit(lane_of(current->id));
  suspend();
  return barrier_result;
}

const Offers& exchange(uint64_t value, uint64_t mask, int line) {
  require_device("a warp operation");
  int lane = lane_of(current->id);
  if (mask && !(mask & bit(lane)))
    fault("lane %d is not in the mask %#llx of the warp operation at line %d", lane, (unsigned long long)mask, line);
  Warp& warp = warp_of(current->id);
  warp.offered[lane] = value;
#ifdef KW_HIPCC
  wait_for_warp(mask, line, nullptr);
#else
  wait_for_warp(mask, line, __builtin_frame_address(0));
#endif
  return warp.released;
}

uint64_t ticks() { return ticks_so_far += tick; }

long either_clock() { return on_fiber() ? ticks() : clock(); }

// A thread that sleeps in a loop gives up the rest of its slice.
void nap() {
  if (!on_fiber()) return;
  count_poll();
  warp_of(current->id).ready |= bit(lane_of(current->id));
  suspend();
}

void fence() {
  if (on_fiber()) current->fence_times[current->fences++ % kept_fences] = ++now;
}

void reached_end() {
  require_device("a __global__ function");
  current->reached_end = true;
}

}  // namespace kwemu
