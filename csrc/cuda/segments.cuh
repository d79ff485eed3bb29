// Reductions over segments of an [edges, heads] array. Several short segments share a warp, a long one uses a whole
// block, and a hub, which is longer than a chunk, uses one block for each chunk.
//
// Blocks cannot synchronize with each other, so a hub needs one launch (stage) for each reduction in the kernel, and
// one to write the results. All stages run the same code. Only ThreadSlice::reduce depends on the stage.
#pragma once

#include "core/hub_chunks.h"
#include "core/softmax_state.h"
#include "cuda/thread_group.cuh"

namespace kgfast::cuda {

// The threads of a group are laid out as [edge lanes, head lanes], so that the group reads consecutive memory.
struct SegmentPlan {
  int64_t segments;
  int64_t heads;
  ThreadGroup head_lanes;  // the threads that process the heads of one edge
  int64_t head_blocks;     // of head_lanes.size() heads each
  ThreadGroup group;       // for a short segment; by default one edge lane for every two edges of an average segment
  int64_t chunk_edges;
  int64_t chunks;
  float* partials;  // [kMaxReductions, chunks, heads]
  int stage = 0;

  SegmentPlan(const Context& context, int64_t segment_count, int64_t edges, int64_t head_count, float* scratch)
      : segments(segment_count),
        heads(head_count),
        head_lanes(ThreadGroup::create_with_min_size(heads)),
        head_blocks(divide_up(heads, head_lanes.size())),
        group(ThreadGroup::create_with_min_size(head_lanes.size() *
                                                ThreadGroup::create_with_min_size(1 + edges / (2 * segments + 1))
                                                    .scale_size(context.group_size_shift)
                                                    .size())),
        chunk_edges(get_hub_chunk_size(edges)),
        chunks(edges > chunk_edges ? divide_up(edges, chunk_edges) : 0),
        partials(scratch) {}

  // The chunks' blocks come first. Segments that are not hubs run only in stage 0.
  Grid get_grid() const {
    return {head_blocks * (chunks * kBlockSize + (stage == 0 ? segments * group.size() : 0)), kBlockSize};
  }
};

template <int kReductions, class Args>
static void launch_stages(const Context& context, void (*kernel)(Args, SegmentPlan), Args args, SegmentPlan plan) {
  static_assert(kReductions <= kMaxReductions);
  if (kReductions > 0 && plan.chunks * plan.heads > 0 && !plan.partials)
    throw std::invalid_argument("partials is missing");
  for (; plan.stage <= kReductions; ++plan.stage) launch_kernel(context, plan.get_grid(), kernel, args, plan);
}

// One thread's positions in one head of a segment, or of a hub's chunk: begin, begin + edge_stride(), ..., below `end`.
struct ThreadSlice {
  const SegmentPlan& plan;
  ThreadGroup group;
  int64_t segment;
  int64_t head;
  int64_t begin;
  int64_t end;
  bool is_leader;      // true in one thread for each segment and head, once its reductions are complete
  int64_t chunk = -1;  // -1 if the segment is not a hub
  // The hub's chunks. The range is empty in a thread that has no head.
  int64_t hub_chunk_begin = 0;
  int64_t hub_chunk_end = 0;
  int reduction_count = 0;  // of the calls to `reduce` so far

  KGFAST_DEVICE int edge_lane() const { return group.thread_rank() >> plan.head_lanes.log2_size; }
  KGFAST_DEVICE int edge_stride() const { return group.size() >> plan.head_lanes.log2_size; }

  // Call this after the last reduction. An earlier call would run again in each later stage.
  template <class Body>
  KGFAST_DEVICE void for_each_position(Body body) const {
    for (int64_t position = begin; position < end; position += edge_stride()) body(position);
  }

  // Reduces get_term(position) over the whole segment, with one call for each position. `accumulator` starts as the
  // identity of `combine`. Every thread of the group must call this.
  template <class Combine, class GetTerm>
  KGFAST_DEVICE float reduce(Combine combine, float accumulator, GetTerm get_term) {
    const int reduction = reduction_count++;
    const auto get_partial = [&](int64_t hub_chunk) -> float& {
      return plan.partials[(reduction * plan.chunks + hub_chunk) * plan.heads + head];
    };
    // In a hub, stage s computes each chunk's partial result of reduction s. It skips later reductions, and gets
    // earlier ones by merging their partial results.
    if (chunk >= 0 && reduction > plan.stage) return accumulator;
    if (chunk >= 0 && reduction < plan.stage) {
      for (int64_t hub_chunk = hub_chunk_begin + edge_lane(); hub_chunk < hub_chunk_end; hub_chunk += edge_stride())
        accumulator = combine(accumulator, get_partial(hub_chunk));
    } else {
      for_each_position([&](int64_t position) { accumulator = combine(accumulator, get_term(position)); });
    }
    const float result = group.reduce(accumulator, combine, plan.head_lanes.size());
    if (chunk >= 0 && reduction == plan.stage) {
      if (head < plan.heads && edge_lane() == 0) get_partial(chunk) = result;
      // Empty the slice, so that the rest of the kernel writes nothing in this stage.
      end = begin;
      is_leader = false;
    }
    return result;
  }

  template <class GetTerm>
  KGFAST_DEVICE float reduce_sum(GetTerm get_term) {
    return reduce(Sum{}, 0.0f, get_term);
  }
};

// A task is one block of heads of one segment or chunk. Tasks are laid out as [segments or chunks, head_blocks].
struct SegmentTask {
  int64_t index;  // of the segment or chunk
  int64_t head;   // of the calling thread; `plan.heads` or more if the thread is idle

  KGFAST_DEVICE SegmentTask(const SegmentPlan& plan, int64_t task_index)
      : index(plan.head_blocks == 1 ? task_index : task_index / plan.head_blocks),
        head((task_index - index * plan.head_blocks) * plan.head_lanes.size() + plan.head_lanes.thread_rank()) {}
};

// The calling thread's slice of positions [begin, end) of segment `task.index`. It is empty if the thread is idle.
KGFAST_DEVICE ThreadSlice create_slice(const SegmentPlan& plan, ThreadGroup group, SegmentTask task, int64_t begin,
                                       int64_t end) {
  ThreadSlice slice = {plan, group, task.index, task.head, begin, task.head < plan.heads ? end : begin, false};
  slice.begin += slice.edge_lane();
  slice.is_leader = task.head < plan.heads && slice.edge_lane() == 0;
  return slice;
}

// Calls body(slice) for this block's chunk. Chunk c starts at position c * chunk_edges, and belongs to the segment at
// that position if the segment is a hub. Every hub contains such a position, so `ptr` alone determines the chunks.
template <class Index, class Body>
KGFAST_DEVICE void process_hub_chunk(const SegmentPlan& plan, const Index* ptr, Body body) {
  SegmentTask task(plan, get_block_index());
  const int64_t chunk = task.index;
  const int64_t chunk_size = plan.chunk_edges;
  const int64_t chunk_begin = chunk * chunk_size;
  // Binary search for the segment that contains `chunk_begin`.
  int64_t segment = 0;
  for (int64_t high = plan.segments; high - segment > 1;) {
    const int64_t middle = (segment + high) / 2;
    if (ptr[middle] <= chunk_begin) {
      segment = middle;
    } else {
      high = middle;
    }
  }
  const int64_t segment_begin = ptr[segment];
  const int64_t segment_end = ptr[segment + 1];
  if (segment_end - segment_begin <= chunk_size) return;
  // A hub's first chunk also includes the hub's edges before it.
  const int64_t first_chunk = divide_up(segment_begin, chunk_size);
  task.index = segment;
  ThreadSlice slice =
      create_slice(plan, ThreadGroup{ThreadGroup::kLog2BlockSize}, task,
                   chunk == first_chunk ? segment_begin : chunk_begin, minimum(chunk_begin + chunk_size, segment_end));
  slice.chunk = chunk;
  slice.is_leader &= chunk == first_chunk;
  if (task.head < plan.heads) {
    slice.hub_chunk_begin = first_chunk;
    slice.hub_chunk_end = divide_up(segment_end, chunk_size);
  }
  body(slice);
}

// Calls body(slice) on each slice of the calling thread. `ptr` is [segments + 1], and the grid is `plan.get_grid()`.
template <class Index, class Body>
KGFAST_DEVICE void for_each_slice(const SegmentPlan& plan, const Index* ptr, Body body) {
  constexpr int kMaxIterations = 32;  // of `plan.group` over one segment; a longer segment uses the whole block
  const int64_t block = get_block_index() - plan.chunks * plan.head_blocks;
  if (block < 0) return process_hub_chunk(plan, ptr, body);

  // Runs `task` if `group` is the right size for its segment. Returns whether the segment needs the whole block.
  const auto run_task = [&](ThreadGroup group, SegmentTask task) {
    const bool exists = task.index < plan.segments;
    const bool is_whole_block = group.log2_size == ThreadGroup::kLog2BlockSize;
    const int64_t begin = exists ? ptr[task.index] : 0;
    const int64_t length = exists ? ptr[task.index + 1] - begin : 0;
    const bool is_hub = length > plan.chunk_edges;
    const bool is_long = !is_hub && length > kMaxIterations * (plan.group.size() >> plan.head_lanes.log2_size);
    if (is_whole_block && !is_long) return false;
    // An idle group still calls `body`, to keep its warp converged.
    if (!exists || is_hub || is_long != is_whole_block) task.head = plan.heads;
    ThreadSlice slice = create_slice(plan, group, task, begin, begin + length);
    body(slice);
    return is_long;
  };
  // First each group runs its own task. Then the whole block runs the tasks of long segments, one at a time.
  const int groups_per_block = kBlockSize >> plan.group.log2_size;
  const SegmentTask group_task(plan, block * groups_per_block + (get_thread_index() >> plan.group.log2_size));
  if (!any_in_block(run_task(plan.group, group_task))) return;
  for (int64_t task_index = block * groups_per_block; task_index < (block + 1) * groups_per_block; ++task_index)
    run_task(ThreadGroup{ThreadGroup::kLog2BlockSize}, SegmentTask(plan, task_index));
}

constexpr int kSoftmaxReductions = 2;

// Calls store_weight(position, weight) with the softmax over the segment. compute_logit(position) is called once for
// each position, and reload_logit(position) must then return the same value.
template <class ComputeLogit, class ReloadLogit, class StoreWeight>
KGFAST_DEVICE void compute_softmax(ThreadSlice& slice, ComputeLogit compute_logit, ReloadLogit reload_logit,
                                   StoreWeight store_weight) {
  const float shift = get_softmax_shift(slice.reduce(Max{}, kMinusInfinity, compute_logit));
  const float scale =
      invert_or_zero(slice.reduce_sum([&](int64_t position) { return expf(reload_logit(position) - shift); }));
  slice.for_each_position(
      [&](int64_t position) { store_weight(position, scale * expf(reload_logit(position) - shift)); });
}

}  // namespace kgfast::cuda
