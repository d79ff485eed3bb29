// The products of a contrastive loss whose queries are mostly zeros. CPU only: dense products are faster on a GPU.
#pragma once

#include "core/types.h"

namespace kgfast {

struct SparseOperands {
  int64_t rows;
  int64_t width;
  int64_t key_count;
  int64_t columns;     // of the tile: `key_count`, padded to kTileAlignment
  const float* query;  // [rows, width]
  const float* keys;   // [key_count, width]
};

// tile = query keys^T
struct SparseLogitsArgs {
  SparseOperands operands;
  float* tile;  // [rows, columns]
};

// With P = scale * tile: grad_query = P keys where the query is not zero, and grad_keys += P^T query.
struct SparseGradsArgs {
  SparseOperands operands;
  const float* tile;   // [rows, columns]
  const float* scale;  // [rows]
  float* grad_query;   // [rows, width] or null
  float* grad_keys;    // [key_count, width] or null
};

}  // namespace kgfast
