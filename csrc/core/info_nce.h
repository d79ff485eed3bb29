#pragma once

#include "core/softmax_state.h"

namespace kgfast {

// Each row's sparse term: an entry adds its logit to that of its key. A key may occur more than once in a row.
struct ExtraEntries {
  int64_t count;        // per row; 0 if there is no such term
  const int64_t* keys;  // [rows, count]
  const float* logits;  // [rows, count]
  float* grad;          // [rows, count]
};

KGFAST_HOST_DEVICE ExtraEntries get_row_entries(const ExtraEntries& entries, int64_t row) {
  const int64_t offset = row * entries.count;
  return {entries.count, entries.keys + offset, entries.logits + offset, entries.grad + offset};
}

// The sum of the values whose key is `key`, in their order.
KGFAST_HOST_DEVICE float sum_matching_values(const int64_t* keys, const float* values, int64_t count, int64_t key) {
  float sum = 0.0f;
  for (int64_t index = 0; index < count; ++index)
    if (keys[index] == key) sum += values[index];
  return sum;
}

KGFAST_HOST_DEVICE float sum_extra_logits(const ExtraEntries& row, int64_t key) {
  return sum_matching_values(row.keys, row.logits, row.count, key);
}

struct ContrastRows {
  int64_t rows;
  const int64_t* positive;   // [rows]
  const int64_t* exclude;    // [rows]; a key that is not a negative; equal to `positive` if there is none
  const float* temperature;  // [rows]
  ExtraEntries extra;
  bool decoupled;
  float* loss;  // [rows]
};

// Each row has its own negatives. One pass over the keys gives the loss and, optionally, the query's gradient.
struct InfoNceRowsArgs {
  ContrastRows contrast;
  DType dtype;  // of the keys
  int64_t width;
  int64_t key_count;
  int64_t negatives_per_row;
  const float* query;        // [rows, width]
  const void* keys;          // [keys, width]
  const float* bias;         // [keys] or null
  const int64_t* negatives;  // [rows, negatives_per_row]
  float* grad_logits;        // [rows, negatives_per_row + 1], the positive last
  float* grad_query;         // [rows, width] or null
};

// A tile's columns are padded to a multiple of this, so that its kernels need no remainder loop.
constexpr int kTileAlignment = 16;

// Rows share their negatives, and a matrix product has already filled `tile` with query . key.
struct InfoNceTileArgs {
  ContrastRows contrast;
  DType dtype;  // of the tile
  int64_t columns;
  const int32_t* column_key;    // [columns]; -1 marks padding
  const float* column_bias;     // [columns]
  const float* positive_logit;  // [rows], before the extra entries
  void* tile;                   // [rows, columns]; out: times `tile_scale`, the gradient of the negatives' logits
  float* tile_scale;            // [rows]
  float* grad_positive;         // [rows], the gradient of the positive's logit

  // Only with extra entries. No two columns may then have the same key.
  const int32_t* key_column;  // [keys]; -1 for a key that is not a negative
  int64_t scratch_rows;
  float* scratch;  // [scratch_rows, columns], for the CPU
};

struct RowLoss {
  float loss;
  float grad_log_sum_exp;  // the gradient of the negatives' log-sum-exp, and minus that of the positive's logit
};

// softplus(logsumexp(negatives) - positive_logit), or with `decoupled`, the difference itself.
KGFAST_HOST_DEVICE RowLoss compute_row_loss(SoftmaxState negatives, float positive_logit, bool decoupled) {
  if (negatives.sum == 0.0f) return {decoupled ? 0.0f : positive_logit - positive_logit, 0.0f};
  // Subtracting first keeps log(sum) from being rounded away when the maximum is large.
  const float margin = (get_softmax_shift(negatives.max) - positive_logit) + logf(negatives.sum);
  if (decoupled) return {margin, 1.0f};
  return {(margin > 0.0f ? margin : 0.0f) + log1pf(expf(-fabsf(margin))), 1.0f / (1.0f + expf(-margin))};
}

}  // namespace kgfast
