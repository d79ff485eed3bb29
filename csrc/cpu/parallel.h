// Parallel loops on torch's threads. A slice never splits a sum, so results do not depend on the number of slices.
#pragma once

#include "core/edge_order.h"
#include "cpu/simd.h"

namespace kgfast::KGFAST_ISA {

// Calls body(first, last) on slices that cover [0, count). `cost` is roughly the floats touched per item.
template <class Body>
static void parallel_for_slices(const Context& context, int64_t count, int64_t cost, Body body) {
  constexpr int64_t kMinCostPerStep = 1 << 16;
  constexpr int64_t kStepsPerThread = 32;
  const int64_t steps = minimum(count / divide_up(kMinCostPerStep, cost + 1),
                                context.threads > 1 ? context.threads * kStepsPerThread : 1);
  if (steps <= 1 || !context.parallel_for) return body(int64_t{0}, count);

  // Guided scheduling, where torch's is static: an idle thread claims a fixed fraction of the remaining steps. Long
  // early slices keep threads from faulting on the same huge page, and short late ones balance the load.
  struct Queue {
    Body& body;
    int64_t count;
    int64_t steps;
    int64_t claim_divisor;
    int64_t next;  // the first unclaimed step
  } queue{body, count, steps, 2 * context.threads, 0};
  const auto run_worker = [](int64_t, int64_t, void* state) {
    Queue& shared_queue = *static_cast<Queue*>(state);
    for (int64_t first; (first = __atomic_load_n(&shared_queue.next, __ATOMIC_RELAXED)) < shared_queue.steps;) {
      const int64_t last = first + divide_up(shared_queue.steps - first, shared_queue.claim_divisor);
      if (__atomic_compare_exchange_n(&shared_queue.next, &first, last, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        shared_queue.body(shared_queue.count * first / shared_queue.steps,
                          shared_queue.count * last / shared_queue.steps);
    }
  };
  if (context.parallel_for(0, steps, 1, run_worker, &queue) != 0) run_worker(0, 0, &queue);
}

// Calls body(job, worker) for each of `count` long jobs. Concurrent calls have different values of `worker`.
template <class Body>
static void parallel_for_jobs(const Context& context, int64_t count, int64_t workers, Body body) {
  int64_t next = 0;
  parallel_for_slices(context, workers, 1 << 16, [&](int64_t worker, int64_t end) {
    for (int64_t job; worker < end && (job = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count;)
      body(job, worker);
  });
}

// The first index in [0, count) for which the ascending get_key(index) is at least `bound`, or `count` if there is
// none.
template <class GetKey>
static int64_t find_lower_bound(int64_t count, int64_t bound, GetKey get_key) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (get_key(middle) < bound) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// The first row for which ptr[row] + row is at least `bound`. Slices are ranges of that key, so that both edges and
// empty rows count as work.
template <class Index>
static int64_t find_first_row(const Index* ptr, int64_t rows, int64_t bound) {
  return find_lower_bound(rows, bound, [&](int64_t row) { return ptr[row] + row; });
}

// Calls body(first_row, last_row) on slices of whole rows.
template <class Index, class Body>
static void parallel_for_rows(const Context& context, const Index* ptr, int64_t rows, int64_t cost, Body body) {
  parallel_for_slices(context, ptr[rows] + rows, cost, [&](int64_t low, int64_t high) {
    body(find_first_row(ptr, rows, low), find_first_row(ptr, rows, high));
  });
}

// Calls body(item) on each WorkItem whose key, the position of its first edge plus its row, is in [low, high). All keys
// are in [0, edges + rows).
template <class Body>
KGFAST_INLINE void for_each_item_in_slice(const EdgeOrder& order, int64_t low, int64_t high, Body body) {
  const auto get_chunk_key = [&](int64_t chunk) {
    return is_padding(order, chunk) ? INT64_MAX : int64_t{order.chunk_begin[chunk]} + order.chunk_row[chunk];
  };
  const int64_t last_row = find_first_row(order.ptr, order.rows, high);
  const int64_t last_chunk = find_lower_bound(order.chunks, high, get_chunk_key);
  int64_t row = find_first_row(order.ptr, order.rows, low);
  int64_t chunk = find_lower_bound(order.chunks, low, get_chunk_key);
  // `body` has one call site, so that it is inlined only once. A hub's row is skipped, because its chunks cover it.
  while (row < last_row || chunk < last_chunk) {
    const WorkItem item = row < last_row ? get_row_work_item(order, row++) : get_chunk_work_item(order, chunk++);
    if (item.edge_count <= kChunkEdges) body(item);
  }
}

}  // namespace kgfast::KGFAST_ISA
