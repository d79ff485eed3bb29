#include "core/info_nce.h"
#include "cuda/tile.cuh"

namespace kgfast::cuda {

// A thread group processes one row. The first tile of the query's gradient is accumulated with the online softmax, so a
// key that fits in one tile is read only once.
template <class T, class TileType>
KGFAST_KERNEL(2)
void info_nce_rows_kernel(InfoNceRowsArgs args, TileType first_tile) {
  constexpr int kBatchSize = TileType::kRowsInFlight;
  const ContrastRows& contrast = args.contrast;
  const ThreadGroup group = first_tile.group;
  // A group beyond the last row recomputes that row and stores nothing.
  const bool is_active = group.index() < contrast.rows;
  const int64_t row = is_active ? group.index() : contrast.rows - 1;
  const int negative_count = int(args.negatives_per_row);
  const int positive = int(contrast.positive[row]);
  const int exclude = int(contrast.exclude[row]);
  const int64_t* negatives = args.negatives + row * negative_count;
  float* logits = args.grad_logits + row * (negative_count + 1);
  const float logit_scale = 1.0f / contrast.temperature[row];
  const Row<float> query_row = {args.query + row * args.width};
  const Fragment query = first_tile.load(query_row);

  const auto get_key_row = [&](int key) {
    return Row<T>{static_cast<const T*>(args.keys) + int64_t{key} * first_tile.width};
  };
  const auto get_bias = [&](int key) {
    return (args.bias ? args.bias[key] : 0.0f) + sum_extra_logits(get_row_entries(contrast.extra, row), key);
  };

  // The online softmax over the negatives, a batch at a time. `sums` is the sum of exp(logit - max) * key.
  SoftmaxState state = {kMinusInfinity, 0.0f};
  Fragment sums = {};
  for (int first = 0; first < negative_count; first += kBatchSize) {
    int keys[kBatchSize];
    decltype(first_tile.load_raw(Row<T>{})) rows[kBatchSize];
    float biases[kBatchSize];
    float batch_logits[kBatchSize] = {};
    float max = kMinusInfinity;
    unroll_loop<kBatchSize>([&](int k) { keys[k] = int(negatives[minimum(first + k, negative_count - 1)]); });
    for (TileType tile = first_tile.next(); tile.exists(); tile = tile.next()) {
      const Fragment query_fragment = tile.load(query_row);
      unroll_loop<kBatchSize>([&](int k) { batch_logits[k] += query_fragment.dot(tile.load(get_key_row(keys[k]))); });
    }
    unroll_loop<kBatchSize>([&](int k) {
      rows[k] = first_tile.load_raw(get_key_row(keys[k]));
      biases[k] = get_bias(keys[k]);
    });
    unroll_loop<kBatchSize>([&](int k) { batch_logits[k] += query.dot(rows[k].to_fragment()); });
    group.reduce_lanes(batch_logits, Sum{});
    unroll_loop<kBatchSize>([&](int k) {
      const bool is_negative = first + k < negative_count && keys[k] != positive && keys[k] != exclude;
      batch_logits[k] = is_negative ? batch_logits[k] * logit_scale + biases[k] : kMinusInfinity;
      max = fmaxf(max, batch_logits[k]);
    });
    sums.scale(update_running_max(state, max));
    unroll_loop<kBatchSize>([&](int k) {
      const float weight = expf(batch_logits[k] - get_softmax_shift(state.max));
      state.sum += weight;
      sums.add(weight, rows[k].to_fragment());
      if (is_active && group.thread_rank() == 0 && first + k < negative_count) logits[first + k] = batch_logits[k];
    });
  }

  // Compute the loss, and replace each stored logit by its gradient.
  float positive_dot[] = {first_tile.compute_partial_dot(query_row, get_key_row(positive))};
  group.reduce_lanes(positive_dot, Sum{});
  const RowLoss result =
      compute_row_loss(state, positive_dot[0] * logit_scale + get_bias(positive), contrast.decoupled);
  const float scale = result.grad_log_sum_exp * invert_or_zero(state.sum);
  const float shift = get_softmax_shift(state.max);
  sync_warp();
  if (is_active) {
    for (int index = group.thread_rank(); index < negative_count; index += group.size())
      logits[index] = scale * expf(logits[index] - shift);
    if (group.thread_rank() == 0) {
      contrast.loss[row] = result.loss;
      logits[negative_count] = -result.grad_log_sum_exp;
    }
  }
  sync_warp();
  if (!is_active) return;
  const ExtraEntries extra = get_row_entries(contrast.extra, row);
  for (int entry = group.thread_rank(); entry < extra.count; entry += group.size()) {
    const int64_t key = extra.keys[entry];
    extra.grad[entry] =
        key == positive ? -result.grad_log_sum_exp : sum_matching_values(negatives, logits, negative_count, key);
  }
  if (!args.grad_query) return;

  // The query's gradient. Tiles after the first read the keys again.
  sums.scale(scale);
  for (TileType tile = first_tile; tile.exists(); tile = tile.next()) {
    if (tile.start > 0) {
      sums = {};
      for (int index = 0; index < negative_count; ++index)
        sums.add(logits[index], tile.load(get_key_row(int(negatives[index]))));
    }
    sums.add(-result.grad_log_sum_exp, tile.load(get_key_row(positive)));
    sums.scale(logit_scale);
    tile.store(args.grad_query + row * args.width, sums);
  }
}

void compute_info_nce_rows(const InfoNceRowsArgs& args, const Context& context) {
  dispatch_tile(args.dtype, args.width, [&](auto element, auto tile) {
    launch_kernel(context, {args.contrast.rows * tile.group.size()},
                  info_nce_rows_kernel<decltype(element), decltype(tile)>, args, tile);
  });
}

// The column that a row's extra entry changes, or -1.
KGFAST_DEVICE int find_entry_column(const InfoNceTileArgs& args, int64_t row, int64_t key) {
  return key == args.contrast.positive[row] || key == args.contrast.exclude[row] ? -1 : args.key_column[key];
}

// Masks the columns of `row` that have extra entries, because a half-precision tile would round their logits. Saves
// those logits in `extra.grad`, and returns this thread's partial softmax state over them.
template <class T>
KGFAST_DEVICE SoftmaxState extract_extra_columns(const InfoNceTileArgs& args, int64_t row, ThreadGroup group,
                                                 bool is_active) {
  const ExtraEntries extra = get_row_entries(args.contrast.extra, row);
  T* products = static_cast<T*>(args.tile) + row * args.columns;
  const float logit_scale = 1.0f / args.contrast.temperature[row];
  SoftmaxState thread_state = {kMinusInfinity, 0.0f};
  for (int entry = group.thread_rank(); is_active && entry < extra.count; entry += group.size()) {
    const int64_t key = extra.keys[entry];
    const int column = find_entry_column(args, row, key);
    if (column < 0) continue;
    const float logit =
        load_as_float(products + column) * logit_scale + (args.column_bias[column] + sum_extra_logits(extra, key));
    extra.grad[entry] = logit;
    int first = 0;
    while (extra.keys[first] != key) ++first;
    if (first != entry) continue;  // count a duplicated key once
    update_running_max(thread_state, logit);
    thread_state.sum += expf(logit - get_softmax_shift(thread_state.max));
  }
  sync_block();
  for (int entry = group.thread_rank(); is_active && entry < extra.count; entry += group.size()) {
    const int column = find_entry_column(args, row, extra.keys[entry]);
    if (column >= 0) store_element(products + column, kMinusInfinity * logit_scale);
  }
  sync_block();
  return thread_state;
}

// A thread group processes one row in two passes. The first computes the softmax state, and the second overwrites the
// row.
template <class T>
KGFAST_KERNEL(4)
void info_nce_tile_kernel(InfoNceTileArgs args, Tile<kFragmentSize> first_tile) {
  static_assert(kTileAlignment % kFragmentSize == 0);
  const ContrastRows& contrast = args.contrast;
  const ThreadGroup group = first_tile.group;
  const bool is_active = group.index() < contrast.rows;
  const int64_t row = is_active ? group.index() : contrast.rows - 1;
  T* products = static_cast<T*>(args.tile) + row * args.columns;
  const uint32_t positive = uint32_t(contrast.positive[row]);
  const uint32_t exclude = uint32_t(contrast.exclude[row]);
  const float logit_scale = 1.0f / contrast.temperature[row];
  const auto for_each_fragment = [&](auto body) {
    for (auto tile = first_tile; is_active && tile.get_column(0) < tile.width; tile = tile.next()) {
      const auto keys = tile.load_raw(Row<int32_t>{args.column_key});
      Fragment logits = tile.load(Row<float>{args.column_bias});
      logits.add(logit_scale, tile.load(Row<T>{products}));
      unroll_loop<kFragmentSize>([&](int k) {
        const uint32_t key = keys.words[k];
        if (key == positive || key == exclude || int32_t(key) < 0) logits.values[k] = kMinusInfinity;
      });
      body(tile, logits);
    }
  };

  SoftmaxState thread_state = {kMinusInfinity, 0.0f};
  if (contrast.extra.count) thread_state = extract_extra_columns<T>(args, row, group, is_active);
  for_each_fragment([&](auto, const Fragment& logits) {
    float max = kMinusInfinity;
    unroll_loop<kFragmentSize>([&](int k) { max = fmaxf(max, logits.values[k]); });
    update_running_max(thread_state, max);
    unroll_loop<kFragmentSize>(
        [&](int k) { thread_state.sum += expf(logits.values[k] - get_softmax_shift(thread_state.max)); });
  });
  update_running_max(thread_state, group.reduce(thread_state.max, Max{}));
  const SoftmaxState state = {thread_state.max, group.reduce(thread_state.sum, Sum{})};

  // The tile and `tile_scale` each get a factor 1 / sqrt(sum). In float16, this avoids both underflow in the tile and
  // overflow in the later matrix products.
  const float inverse_sqrt_sum = invert_or_zero(sqrtf(state.sum));
  for_each_fragment([&](auto tile, Fragment weights) {
    unroll_loop<kFragmentSize>(
        [&](int k) { weights.values[k] = inverse_sqrt_sum * expf(weights.values[k] - get_softmax_shift(state.max)); });
    tile.store(products, weights);
  });
  const ExtraEntries extra = get_row_entries(contrast.extra, row);
  if (extra.count) sync_block();  // the extracted columns overwrite zeros that other threads have just stored
  if (!is_active || (group.thread_rank() != 0 && group.thread_rank() >= extra.count)) return;
  const RowLoss result =
      compute_row_loss(state, args.positive_logit[row] + sum_extra_logits(extra, positive), contrast.decoupled);
  for (int entry = group.thread_rank(); entry < extra.count; entry += group.size()) {
    const int64_t key = extra.keys[entry];
    const int column = find_entry_column(args, row, key);
    const float weight = column < 0 ? 0.0f : inverse_sqrt_sum * expf(extra.grad[entry] - get_softmax_shift(state.max));
    if (column >= 0) store_element(products + column, weight);  // entries with one key store the same bits
    extra.grad[entry] =
        key == positive ? -result.grad_log_sum_exp : result.grad_log_sum_exp * inverse_sqrt_sum * weight;
  }
  if (group.thread_rank() != 0) return;
  contrast.loss[row] = result.loss;
  args.tile_scale[row] = result.grad_log_sum_exp * inverse_sqrt_sum;
  args.grad_positive[row] = -result.grad_log_sum_exp;
}

void compute_info_nce_tile(const InfoNceTileArgs& args, const Context& context) {
  const ThreadGroup group = args.columns >= kBlockSize * kFragmentSize
                                ? ThreadGroup{ThreadGroup::kLog2BlockSize}
                                : ThreadGroup::create_with_min_size(args.columns / kFragmentSize);
  dispatch_element_type(args.dtype, [&](auto element) {
    launch_kernel(context, {args.contrast.rows * group.size(), kBlockSize}, info_nce_tile_kernel<decltype(element)>,
                  args, Tile<kFragmentSize>{group, int(args.columns)});
  });
}

}  // namespace kgfast::cuda
