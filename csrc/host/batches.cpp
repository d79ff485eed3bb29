#include "host/batches.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/host.h"

namespace kgfast::host {
namespace {

// In loop iterations. Each access to a row of a large table is a cache miss.
constexpr int64_t kPrefetchDistance = 8;
constexpr int64_t kFloatsPerCacheLine = 16;

template <class Index>
void check_range(const char* name, const Index* values, int64_t count, int64_t bound) {
  bool is_out_of_range = false;
  for (int64_t index = 0; index < count; ++index) is_out_of_range |= (values[index] < 0) | (values[index] >= bound);
  if (is_out_of_range) throw_index_error(name, bound);
}

// Has one accumulator for each lane, so that the compiler may vectorise it without reordering a sum.
float sum_squares(const float* values, int64_t count) {
  constexpr int kLanes = 8;
  float lanes[kLanes] = {};
  float total = 0;
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes)
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[index + lane] * values[index + lane];
  for (; index < count; ++index) total += values[index] * values[index];
  for (float lane : lanes) total += lane;
  return total;
}

template <bool kForWriting>
void prefetch_floats(const float* values, int64_t count) {
  for (int64_t index = 0; index < count; index += kFloatsPerCacheLine) __builtin_prefetch(values + index, kForWriting);
}

// Updates the rows `args.rows[first:last]` with the sum of each one's gradients, scaled by one second moment per row.
void update_row_slice(const UpdateRowsArgs& args, int64_t first, int64_t last) {
  const int64_t width = args.width;
  std::vector<float> sum(width);
  for (int64_t index = first; index < last; ++index) {
    if (index + 2 * kPrefetchDistance < last) {
      const int64_t prefetch_row = args.rows[index + 2 * kPrefetchDistance];
      prefetch_floats<true>(args.moments + 2 * prefetch_row, 2);
      prefetch_floats<true>(args.table + prefetch_row * width, width);
    }
    std::fill(sum.begin(), sum.end(), 0.0f);
    for (int64_t term = args.ptr[index]; term < args.ptr[index + 1]; ++term) {
      if (term + kPrefetchDistance < args.gradient_count)
        prefetch_floats<false>(args.gradient + args.order[term + kPrefetchDistance] * width, width);
      const float* gradient = args.gradient + args.order[term] * width;
      for (int64_t column = 0; column < width; ++column) sum[column] += gradient[column];
    }
    const float square_sum = sum_squares(sum.data(), width);
    if (square_sum == 0) continue;
    float* row = args.table + args.rows[index] * width;
    float* moments = args.moments + 2 * args.rows[index];
    moments[0] = args.moment_decay * moments[0] + square_sum / width;
    moments[1] = args.moment_decay * moments[1] + 1;
    const float step = args.learning_rate / (std::sqrt(moments[0] / moments[1]) + args.epsilon);
    const float weight_decay_factor = args.weight_decay_factor;
    for (int64_t column = 0; column < width; ++column)
      row[column] = weight_decay_factor * row[column] - step * sum[column];
  }
}

// Calls body(first, last) on slices of [0, count).
template <class Body>
void parallel_for_slices(const Context& context, int64_t count, int64_t grain, Body body) {
  const auto call_body = [](int64_t first, int64_t last, void* state) { (*static_cast<Body*>(state))(first, last); };
  if (!context.parallel_for) return body(0, count);
  if (context.parallel_for(0, count, grain, call_body, &body) != 0)
    throw std::runtime_error("torch_parallel_for failed");
}

// Writes each triple's forward or inverse edge to row next[source] of `args.columns`, and increments next[source]. The
// triple, next[source] and that row are three dependent cache misses, so they are prefetched in three stages.
void write_edges(const ListEdgesArgs& args, bool is_inverse, int32_t* next) {
  // Columns of `triples`, with a stride of 3.
  const int64_t* sources = args.triples + 2 * is_inverse;
  const int64_t* neighbors = args.triples + 2 * !is_inverse;
  const auto get_source_address = [&](int64_t index) {
    return sources + 3 * int64_t{args.order[minimum(index, args.count - 1)]};
  };
  for (int64_t index = 0; index < args.count; ++index) {
    __builtin_prefetch(get_source_address(index + 6 * kPrefetchDistance));
    __builtin_prefetch(next + *get_source_address(index + 4 * kPrefetchDistance), true);
    __builtin_prefetch(args.columns + 3 * int64_t{next[*get_source_address(index + 2 * kPrefetchDistance)]}, true);
    const int64_t triple = args.order[index];
    int32_t* edge = args.columns + 3 * int64_t{next[sources[3 * triple]]++};
    edge[0] = static_cast<int32_t>(args.triples[3 * triple + 1] + is_inverse * args.relations);
    edge[1] = static_cast<int32_t>(neighbors[3 * triple]);
    edge[2] = static_cast<int32_t>(triple);
  }
}

}  // namespace

int64_t sample_lists(const SampleListsArgs& args, const Context&) {
  check_range("list_ids", args.list_ids, args.selected_count, args.lists);
  int64_t written_count = 0;
  for (int64_t row = 0; row < args.selected_count; ++row) {
    if (row + kPrefetchDistance < args.selected_count)
      __builtin_prefetch(args.ptr + args.list_ids[row + kPrefetchDistance]);
    const int64_t start = args.ptr[args.list_ids[row]];
    const int64_t length = args.ptr[args.list_ids[row] + 1] - start;
    const int64_t count = minimum(length, args.max_samples);
    // Systematic sampling: `count` evenly spaced items with a random phase.
    const int64_t phase = count < length ? static_cast<uint64_t>(args.random_values[row]) % length : 0;
    for (int64_t step = 0; step < count; ++step, ++written_count) {
      args.row[written_count] = row;
      args.item[written_count] = start + (count < length ? (step * length + phase) / count : step);
    }
  }
  return written_count;
}

int64_t compact_ids(const CompactIdsArgs& args, const Context&) {
  // A hash table with linear probing, at most half full. Each slot is an index into `unique_ids`, or -1.
  int bits = 1;
  while ((int64_t{1} << bits) < 2 * args.count) ++bits;
  std::vector<int32_t> slots(size_t{1} << bits, -1);
  int32_t unique_count = 0;
  for (int64_t index = 0; index < args.count; ++index) {
    const int64_t id = args.ids[index];
    size_t slot = static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15ull >> (64 - bits);
    while (slots[slot] >= 0 && args.unique_ids[slots[slot]] != id) slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      args.unique_ids[unique_count] = id;
      slots[slot] = unique_count++;
    }
    args.inverse_index[index] = slots[slot];
  }
  return unique_count;
}

int64_t sort_by_key(const SortByKeyArgs& args, const Context&) {
  check_range("key", args.key, args.count, args.groups);
  std::fill_n(args.ptr, args.groups + 1, 0);
  for (int64_t index = 0; index < args.count; ++index) ++args.ptr[args.key[index]];
  for (int64_t group = 1; group <= args.groups; ++group) args.ptr[group] += args.ptr[group - 1];
  // Filling each group from its end leaves `ptr` at the starts.
  for (int64_t index = args.count - 1; index >= 0; --index)
    args.order[--args.ptr[args.key[index]]] = static_cast<int32_t>(index);
  return args.count;
}

int64_t list_edges(const ListEdgesArgs& args, const Context& context) {
  check_range("order", args.order, args.count, args.count);
  std::vector<int32_t> next[2] = {std::vector<int32_t>(args.entities), std::vector<int32_t>(args.entities)};
  bool is_out_of_range[2] = {};
  const auto for_each_direction = [&](auto body) {
    parallel_for_slices(context, 2, args.count < (1 << 16) ? 2 : 1, [&](int64_t direction, int64_t last) {
      for (; direction < last; ++direction) body(direction, next[direction].data());
    });
  };
  // Count each entity's forward edges (direction 0) and inverse edges (direction 1).
  for_each_direction([&](int64_t direction, int32_t* degree) {
    for (const int64_t* entity = args.triples + 2 * direction; entity < args.triples + 3 * args.count; entity += 3)
      *entity < 0 || *entity >= args.entities ? is_out_of_range[direction] = true : ++degree[*entity];
  });
  if (is_out_of_range[0] || is_out_of_range[1])
    throw std::out_of_range("entities must be below " + std::to_string(args.entities));
  // Replace the counts by start positions. An entity's forward edges precede its inverse edges.
  args.ptr[0] = 0;
  for (int64_t entity = 0; entity < args.entities; ++entity) {
    const int32_t start = args.ptr[entity];
    const int32_t middle = start + next[0][entity];
    args.ptr[entity + 1] = middle + next[1][entity];
    next[0][entity] = start;
    next[1][entity] = middle;
  }
  for_each_direction([&](int64_t direction, int32_t* next_position) { write_edges(args, direction, next_position); });
  return 2 * args.count;
}

int64_t update_rows(const UpdateRowsArgs& args, const Context& context) {
  check_range("rows", args.rows, args.row_count, args.table_rows);
  check_range("ptr", args.ptr, args.row_count + 1, args.gradient_count + 1);
  check_range("order", args.order, args.gradient_count, args.gradient_count);
  constexpr int64_t kMinRowsPerThread = 1024;
  parallel_for_slices(context, args.row_count, kMinRowsPerThread,
                      [&](int64_t first, int64_t last) { update_row_slice(args, first, last); });
  return args.row_count;
}

// Processes one rule head at a time, so that its rules fit in a small dense table, which needs no search.
int64_t find_max_confidence(const MaxConfidenceArgs& args, const Context& context) {
  check_range("relation", args.relation, args.count, args.relations);
  const std::vector<int32_t> relation(args.relation, args.relation + args.count);
  std::vector<int32_t> ptr(args.relations + 1);
  std::vector<int32_t> order(args.count);
  sort_by_key({args.count, args.relations, relation.data(), ptr.data(), order.data()}, context);
  std::vector<float> confidence_by_body(args.relations);
  int64_t rule = 0;
  for (int64_t rule_head = 0; rule_head < args.relations; ++rule_head) {
    if (ptr[rule_head] == ptr[rule_head + 1]) continue;
    const int64_t base_key = rule_head * args.relations;
    // Scatter this head's rules into the table.
    rule = std::lower_bound(args.key + rule, args.key + args.rules, base_key) - args.key;
    const int64_t first_rule = rule;
    for (; rule < args.rules && args.key[rule] >= base_key && args.key[rule] < base_key + args.relations; ++rule)
      confidence_by_body[args.key[rule] - base_key] = args.confidence[rule];
    confidence_by_body[rule_head] = 0;
    // A target's entries are adjacent, so scan in both directions from each entry that has this head.
    for (int32_t position = ptr[rule_head]; position < ptr[rule_head + 1]; ++position) {
      const int64_t entry = order[position];
      const int64_t target = args.target[entry];
      float running_max = 0;
      for (int64_t index = entry; index >= 0 && args.target[index] == target; --index)
        running_max = std::max(running_max, confidence_by_body[relation[index]]);
      for (int64_t index = entry; index < args.count && args.target[index] == target; ++index)
        running_max = std::max(running_max, confidence_by_body[relation[index]]);
      args.max_confidence[entry] = running_max;
    }
    for (int64_t written_rule = first_rule; written_rule < rule; ++written_rule)
      confidence_by_body[args.key[written_rule] - base_key] = 0;
  }
  return args.count;
}

}  // namespace kgfast::host
