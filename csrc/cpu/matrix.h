// A single-threaded product of small float matrices.
#pragma once

#include "cpu/rows.h"

namespace kgfast::KGFAST_ISA {

// A row-major view.
struct Matrix {
  float* data;
  int64_t stride;
  KGFAST_ALWAYS_INLINE float* operator[](int64_t row) const { return data + row * stride; }
};

// The left operand of a product. Swapping its strides transposes it.
struct StridedMatrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// The part of add_matrix_product for rows [first_row, first_row + kRows) and the columns of `tile`.
template <int kRows, class TileType>
KGFAST_INLINE void add_block_product(TileType tile, Matrix out, int64_t first_row, StridedMatrix left,
                                     const float* right, int64_t right_stride, int64_t inner_size) {
  // Accumulate in registers the outer product of each column of `left` and the matching row of `right`.
  Vec sums[kRows][TileType::kVectors] = {};
  const float* left_column = left.data + first_row * left.row_stride;
  for (int64_t inner = 0; inner < inner_size; ++inner, left_column += left.column_stride, right += right_stride) {
    Vec right_vectors[TileType::kVectors];
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { right_vectors[k] = tile.load(right, k); });
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row)
      tile.for_each_vector(
          [&](int k) KGFAST_ALWAYS_INLINE { sums[row][k] += left_column[row * left.row_stride] * right_vectors[k]; });
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { sums[row][k] += tile.load(out[first_row + row], k); });
    tile.store(out[first_row + row], sums[row]);
  }
}

// out[rows, columns] += left[rows, inner_size] @ right[inner_size, columns], in blocks whose sums fill the registers.
static void add_matrix_product(Matrix out, int64_t rows, int64_t columns, StridedMatrix left, const float* right,
                               int64_t right_stride, int64_t inner_size) {
  const auto add_tile_product = [&](auto tile) KGFAST_ALWAYS_INLINE {
    int64_t row = 0;
    for (; row + 6 <= rows; row += 6) add_block_product<6>(tile, out, row, left, right, right_stride, inner_size);
    for (; row + 2 <= rows; row += 2) add_block_product<2>(tile, out, row, left, right, right_stride, inner_size);
    if (row < rows) add_block_product<1>(tile, out, row, left, right, right_stride, inner_size);
  };
  constexpr int kVectors = kLanes == 16 ? 4 : 2;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
    add_tile_product(Tile<kVectors, AllLanes>{column, {}});
  for (; column < columns; column += kLanes)
    add_tile_product(Tile<1, int>{column, static_cast<int>(minimum<int64_t>(kLanes, columns - column))});
}

}  // namespace kgfast::KGFAST_ISA
