#include "core/info_nce.h"

#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "cpu/softmax.h"

namespace kgfast::KGFAST_ISA {

// Negatives are scored in groups that are still in the L1 cache when they are summed into the gradient.
constexpr int kGroupSize = 16;
// The number of negatives between the prefetch of a key and its use.
constexpr int kKeyPrefetchDistance = kDotBatchSize;
// The number of a row's negatives that are filtered by KeyRange at one time.
constexpr int64_t kMaxBatchSize = 16 * kGroupSize;

// `sum_matching_values` for each of `search_keys`, with the loops exchanged so that the inner one vectorises.
static void sum_matching_values_per_key(const int64_t* keys, const float* values, int64_t count,
                                        const int64_t* search_keys, float* __restrict sums, int64_t search_key_count) {
  for (int64_t offset = 0; offset < search_key_count; ++offset) sums[offset] = 0.0f;
  for (int64_t index = 0; index < count; ++index) {
    const int32_t key = static_cast<int32_t>(keys[index]);
    const float value = values[index];
    for (int64_t offset = 0; offset < search_key_count; ++offset)
      sums[offset] += static_cast<int32_t>(search_keys[offset]) == key ? value : 0.0f;
  }
}

// One pass over the rows processes the negatives whose keys are in [low, high).
struct KeyRange {
  int64_t low;
  int64_t high;
};

// A large table that is read often is processed in blocks of keys, each of which stays in the cache for all rows.
static int64_t get_keys_per_block(const InfoNceRowsArgs& args, int64_t element_bytes) {
  constexpr int64_t kBlockBytes = 16 << 20;
  constexpr int64_t kMinReadsPerKey = 4;
  const int64_t blocks = divide_up(args.key_count * args.width * element_bytes, kBlockBytes);
  const bool is_beneficial = blocks > 1 && args.negatives_per_row >= blocks * kGroupSize / 2 &&
                             args.contrast.rows * args.negatives_per_row >= kMinReadsPerKey * args.key_count;
  return is_beneficial ? divide_up(args.key_count, blocks) : args.key_count;
}

// Scores the row's negatives at the first `count` of `indices`, and adds them to `state` and to the query's gradient.
// `indices` has kKeyPrefetchDistance more valid entries, which are only prefetched.
template <class T>
KGFAST_INLINE void add_negatives(const InfoNceRowsArgs& args, int64_t row, const int64_t* indices, int count,
                                 SoftmaxState& state) {
  const int64_t width = args.width;
  const T* keys = static_cast<const T*>(args.keys);
  const float* query = args.query + row * width;
  const int64_t* negatives = args.negatives + row * args.negatives_per_row;
  float* logits = args.grad_logits + row * (args.negatives_per_row + 1);
  const float temperature = args.contrast.temperature[row];
  const int32_t positive = static_cast<int32_t>(args.contrast.positive[row]);
  const int32_t exclude = static_cast<int32_t>(args.contrast.exclude[row]);
  // Both arrays are padded beyond `count`, so that the last group is full.
  const T* rows[kMaxBatchSize + kKeyPrefetchDistance];
  int32_t key_ids[kMaxBatchSize + kKeyPrefetchDistance];
  const int padded_count = static_cast<int>(divide_up(count, kGroupSize)) * kGroupSize + kKeyPrefetchDistance;
  for (int index = 0; index < padded_count; ++index) {
    const int64_t key = negatives[indices[minimum(index, count + kKeyPrefetchDistance - 1)]];
    rows[index] = keys + key * width;
    key_ids[index] = static_cast<int32_t>(key);
    // Narrow rows are consumed too quickly for the prefetch distance of compute_lane_dots, and all of them fit in L1.
    if (width * sizeof(T) <= 2 * kCacheLineBytes) {
      __builtin_prefetch(rows[index]);
      __builtin_prefetch(rows[index] + width - 1);
    }
  }
  for (int first = 0; first < count; first += kGroupSize) {
    const int size = minimum(kGroupSize, count - first);
    const T* const* group = rows + first;
    // `weights` holds the group's biases, then its logits, and finally exp(logit - max).
    float weights[kGroupSize] = {};
    if (args.bias)
      for (int index = 0; index < size; ++index) weights[index] = args.bias[key_ids[first + index]];
    if (args.contrast.extra.count)
      for (int index = 0; index < size; ++index) weights[index] += logits[indices[first + index]];
    Vec products[kGroupSize];
    Vec maxima = splat(kMinusInfinity);
    for (int offset = 0; offset < kGroupSize; offset += kDotBatchSize)
      compute_lane_dots(query, group + offset, offset < size ? width : 0, products + offset);
    for (int offset = 0; offset < kGroupSize; offset += kLanes) {
      const IntVec key = load_vector(key_ids + first + offset);
      const IntVec is_skipped = (key == positive) | (key == exclude) | (get_lane_indices() >= size - offset);
      const Vec scaled = sum_interleaved<kLanes>(products + offset) / temperature;
      const Vec scores = is_skipped ? splat(kMinusInfinity) : scaled + load_vector(weights + offset);
      store_vector(weights + offset, scores);
      maxima = maximum(maxima, scores);
    }
    for (int index = 0; index < size; ++index) logits[indices[first + index]] = weights[index];
    // `update_running_max` without its branch, which is unpredictable in a row's first groups.
    const Vec max = maximum(splat(state.max), reduce_max(maxima));
    const Vec shift = max == kMinusInfinity ? Vec{} : max;
    const float rescale_factor = exp_nonpositive(state.max - shift)[0];
    Vec sum = {};
    for (int offset = 0; offset < kGroupSize; offset += kLanes) {
      const Vec exps = exp_nonpositive(load_vector(weights + offset) - shift);
      store_vector(weights + offset, exps);
      sum += exps;
    }
    state = {max[0], state.sum * rescale_factor + reduce_sum(sum)[0]};
    if (!args.grad_query) continue;
    // Until the last pass ends, `grad_query` holds the sum of exp(logit - max) * key.
    float* weighted_keys = args.grad_query + row * width;
    sum_rows(
        width, size,
        [&](auto tile, int index, Vec* sums)
            KGFAST_ALWAYS_INLINE { add_scaled(tile, sums, weights[index], group[index]); },
        [&](auto tile, Vec* sums) KGFAST_ALWAYS_INLINE {
          add_scaled(tile, sums, rescale_factor, weighted_keys);
          tile.store(weighted_keys, sums);
        });
  }
}

// Processes the negatives of `row` whose keys are in `range`. The last pass also writes the loss and the gradients.
// Between passes, the softmax state is stored in the row's loss and in its positive's gradient.
template <class T>
static void process_row_pass(const InfoNceRowsArgs& args, int64_t row, KeyRange range) {
  const ContrastRows& contrast = args.contrast;
  const int64_t width = args.width;
  const int64_t count = args.negatives_per_row;
  const T* keys = static_cast<const T*>(args.keys);
  const float* query = args.query + row * width;
  const int64_t* negatives = args.negatives + row * count;
  float* logits = args.grad_logits + row * (count + 1);
  float* weighted_keys = args.grad_query ? args.grad_query + row * width : nullptr;
  const ExtraEntries extra = get_row_entries(contrast.extra, row);
  const bool is_first_pass = range.low == 0;
  const bool is_last_pass = range.high >= args.key_count;
  if (is_first_pass && weighted_keys) __builtin_memset(weighted_keys, 0, width * sizeof(float));
  if (is_first_pass && extra.count)
    sum_matching_values_per_key(extra.keys, extra.logits, extra.count, negatives, logits, count);

  SoftmaxState state =
      is_first_pass ? SoftmaxState{kMinusInfinity, 0.0f} : SoftmaxState{contrast.loss[row], logits[count]};
  for (int64_t first = 0; first < count; first += kMaxBatchSize) {
    const int64_t last = minimum(first + kMaxBatchSize, count);
    int64_t indices[kMaxBatchSize + kKeyPrefetchDistance];
    int batch_size = 0;
    if (is_first_pass && is_last_pass) {
      for (; batch_size < last - first; ++batch_size) indices[batch_size] = first + batch_size;
    } else {
      for (int64_t index = first; index < last; ++index) {
        indices[batch_size] = index;
        batch_size += (negatives[index] >= range.low) & (negatives[index] < range.high);
      }
    }
    if (batch_size == 0) continue;
    // In a single pass, prefetching continues into the next row.
    for (int padding = 0; padding < kKeyPrefetchDistance; ++padding)
      indices[batch_size + padding] =
          is_first_pass && is_last_pass ? minimum(last + padding, (contrast.rows - row) * count - 1) : indices[0];
    add_negatives<T>(args, row, indices, batch_size, state);
  }
  contrast.loss[row] = state.max;
  logits[count] = state.sum;
  if (!is_last_pass) return;

  // Compute the loss, and replace each stored logit by its gradient.
  const T* positive = keys + contrast.positive[row] * width;
  const float positive_bias = args.bias ? args.bias[contrast.positive[row]] : 0.0f;
  const float positive_logit = dot(query, positive, width) / contrast.temperature[row] + positive_bias;
  const RowLoss result =
      compute_row_loss(state, positive_logit + sum_extra_logits(extra, contrast.positive[row]), contrast.decoupled);
  const float scale = result.grad_log_sum_exp * invert_or_zero(state.sum);
  const float shift = get_softmax_shift(state.max);
  contrast.loss[row] = result.loss;
  logits[count] = -result.grad_log_sum_exp;
  assign_row(logits, count, [&](auto tile, int k) { return scale * exp_nonpositive(tile.load(logits, k) - shift); });
  if (extra.count) sum_matching_values_per_key(negatives, logits, count, extra.keys, extra.grad, extra.count);
  for (int64_t entry = 0; entry < extra.count; ++entry)
    if (extra.keys[entry] == contrast.positive[row]) extra.grad[entry] = -result.grad_log_sum_exp;
  if (!weighted_keys) return;
  const float logit_scale = 1.0f / contrast.temperature[row];
  assign_row(weighted_keys, width, [&](auto tile, int k) {
    return logit_scale * (scale * tile.load(weighted_keys, k) - result.grad_log_sum_exp * tile.load(positive, k));
  });
}

void compute_info_nce_rows(const InfoNceRowsArgs& args, const Context& context) {
  dispatch_element_type(args.dtype, [&](auto element) {
    const int64_t cost = (args.negatives_per_row + 1) * (args.width + kLanes + args.contrast.extra.count);
    const int64_t keys_per_block = get_keys_per_block(args, sizeof element);
    for (int64_t low = 0; low < args.key_count; low += keys_per_block)
      parallel_for_slices(context, args.contrast.rows, cost, [&](int64_t first, int64_t last) {
        for (int64_t row = first; row < last; ++row)
          process_row_pass<decltype(element)>(args, row, {low, low + keys_per_block});
      });
  });
}

template <class T>
static void process_tile_row(const InfoNceTileArgs& args, int64_t row, const float* bias, float positive_logit) {
  // Smaller weights add nothing to a float32 sum, but would make the matrix products that follow subnormal and slow.
  constexpr float kNegligibleLogit = -50.0f;
  const ContrastRows& contrast = args.contrast;
  T* tile = static_cast<T*>(args.tile) + row * args.columns;
  const int32_t positive = static_cast<int32_t>(contrast.positive[row]);
  const int32_t exclude = static_cast<int32_t>(contrast.exclude[row]);
  const float logit_scale = 1.0f / contrast.temperature[row];
  const auto get_logits = [=, keys = args.column_key](int64_t offset) KGFAST_ALWAYS_INLINE {
    const IntVec key = load_raw<IntVec>(keys + offset);
    const Vec logit = load_vector(tile + offset) * logit_scale + load_vector(bias + offset);
    return (key == positive) | (key == exclude) | (key < 0) ? splat(kMinusInfinity) : logit;
  };

  Vec maxima = splat(kMinusInfinity);
  for (int64_t offset = 0; offset < args.columns; offset += kLanes) maxima = maximum(maxima, get_logits(offset));
  const float max = reduce_max(maxima)[0];
  const float shift = get_softmax_shift(max);
  const Vec sums = sum_terms(0, args.columns / kLanes, [&](int64_t vector) KGFAST_ALWAYS_INLINE {
    const Vec exps = exp_nonpositive(get_logits(vector * kLanes) - shift, kNegligibleLogit);
    store_vector(tile + vector * kLanes, exps);
    return exps;
  });
  const float sum = reduce_sum(sums)[0];
  const RowLoss result = compute_row_loss({max, sum}, positive_logit, contrast.decoupled);
  contrast.loss[row] = result.loss;
  args.tile_scale[row] = result.grad_log_sum_exp * invert_or_zero(sum);
  args.grad_positive[row] = -result.grad_log_sum_exp;
}

// `bias` is a copy of `column_bias`. The row's extra entries are added to it, and removed again before returning.
template <class T>
static void process_tile_row_with_extra(const InfoNceTileArgs& args, int64_t row, float* bias) {
  const ExtraEntries extra = get_row_entries(args.contrast.extra, row);
  const int64_t positive = args.contrast.positive[row];
  for (int64_t entry = 0; entry < extra.count; ++entry) {
    const int32_t column = args.key_column[extra.keys[entry]];
    if (column >= 0) bias[column] += extra.logits[entry];
  }
  process_tile_row<T>(args, row, bias, args.positive_logit[row] + sum_extra_logits(extra, positive));
  const T* weights = static_cast<const T*>(args.tile) + row * args.columns;
  for (int64_t entry = 0; entry < extra.count; ++entry) {
    const int32_t column = args.key_column[extra.keys[entry]];
    extra.grad[entry] = 0.0f;
    if (column >= 0) {
      extra.grad[entry] = args.tile_scale[row] * load_vector(weights + column, 1)[0];
      bias[column] = args.column_bias[column];
    }
    if (extra.keys[entry] == positive) extra.grad[entry] = args.grad_positive[row];
  }
}

void compute_info_nce_tile(const InfoNceTileArgs& args, const Context& context) {
  static_assert(kTileAlignment % kLanes == 0);
  const int64_t rows = args.contrast.rows;
  const int64_t cost = 2 * args.columns;
  dispatch_element_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.contrast.extra.count == 0) {
      return parallel_for_slices(context, rows, cost, [&](int64_t first, int64_t last) {
        for (int64_t row = first; row < last; ++row)
          process_tile_row<T>(args, row, args.column_bias, args.positive_logit[row]);
      });
    }
    // The rows are split into one partition for each scratch row, so that no two slices use the same scratch row.
    const int64_t partition_count = args.scratch_rows;
    parallel_for_slices(context, partition_count, cost * rows / partition_count, [&](int64_t first, int64_t last) {
      float* bias = args.scratch + first * args.columns;
      for (int64_t column = 0; column < args.columns; ++column) bias[column] = args.column_bias[column];
      for (int64_t row = rows * first / partition_count; row < rows * last / partition_count; ++row)
        process_tile_row_with_extra<T>(args, row, bias);
    });
  });
}

}  // namespace kgfast::KGFAST_ISA
