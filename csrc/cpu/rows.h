// Arithmetic on rows of any width: dot products, and sums of many rows that stay in registers.
#pragma once

#include "cpu/simd.h"

namespace kgfast::KGFAST_ISA {

constexpr unsigned kCacheLineBytes = 64;

// A row that loads as zero in the columns where `argmax` is not `position`.
template <class T>
struct ArgmaxMaskedRow {
  const T* row;
  const int32_t* argmax;
  int32_t position;
};

// `kVectors` consecutive vectors of a row, from `column` on. `Lanes` is AllLanes, or the number of lanes at the row's
// end.
template <int kCount, class Lanes>
struct Tile {
  static constexpr int kVectors = kCount;
  int64_t column;
  Lanes lanes;

  template <class Body>
  KGFAST_INLINE void for_each_vector(Body body) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) body(k);
  }

  // Returns row + column. The asm makes it opaque to GCC, which would otherwise spill each vector's offset to the stack
  // and reload it for each row.
  template <class T>
  KGFAST_ALWAYS_INLINE T* get_start(T* row) const {
    row += column;
    asm("" : "+r"(row));
    return row;
  }

  template <class T>
  KGFAST_ALWAYS_INLINE auto load(const T* row, int k) const {
    return load_vector(get_start(row) + k * kLanes, lanes);
  }

  template <class T>
  KGFAST_ALWAYS_INLINE Vec load(ArgmaxMaskedRow<T> masked, int k) const {
    const Vec values = load(masked.row, k);
    return load(masked.argmax, k) == masked.position ? values : Vec{};
  }

  template <class T, class Vector>
  KGFAST_ALWAYS_INLINE void store(T* row, const Vector* vectors) const {
    for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { store_vector(get_start(row) + k * kLanes, vectors[k], lanes); });
  }

  // Gathered rows follow no pattern that the hardware could predict. With `kLocality` below 3, L1 is not filled.
  template <int kLocality = 3, class T>
  KGFAST_ALWAYS_INLINE void prefetch(const T* row) const {
    for (unsigned byte = 0; byte < kVectors * kLanes * sizeof(T); byte += kCacheLineBytes)
      __builtin_prefetch(reinterpret_cast<const char*>(get_start(row)) + byte, 0, kLocality);
  }

  template <class T>
  KGFAST_ALWAYS_INLINE void prefetch(ArgmaxMaskedRow<T> masked) const {
    prefetch(masked.row);
    prefetch(masked.argmax);
  }
};

// Calls body(tile) on tiles that cover a row. Eight vectors of sums leave registers free for the operands.
template <class Body>
KGFAST_INLINE void for_each_tile(int64_t width, Body body) {
  constexpr int kMediumVectors = kLanes == 8 ? 4 : 2;  // with AVX2 or AVX-512, a row of 32 is then one tile
  int64_t column = 0;
  for (; column + 8 * kLanes <= width; column += 8 * kLanes) body(Tile<8, AllLanes>{column, {}});
  for (; column + kMediumVectors * kLanes <= width; column += kMediumVectors * kLanes)
    body(Tile<kMediumVectors, AllLanes>{column, {}});
  for (; column < width; column += kLanes)
    column + kLanes <= width ? body(Tile<1, AllLanes>{column, {}})
                             : body(Tile<1, int>{column, static_cast<int>(width - column)});
}

// Returns a . b over `width` columns, and prefetches `prefetch_rows` in the same loop.
template <class A, class B, class... PrefetchRows>
KGFAST_INLINE float dot(A a, B b, int64_t width, PrefetchRows... prefetch_rows) {
  Vec sums[4] = {};
  for_each_tile(width, [&](auto tile) KGFAST_ALWAYS_INLINE {
    (tile.prefetch(prefetch_rows), ...);
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { sums[k % 4] += tile.load(a, k) * tile.load(b, k); });
  });
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

constexpr int kDotBatchSize = 8;

// For k < kDotBatchSize, the lanes of sums[k] add up to a . rows[k]. Interleaving the rows keeps more loads in flight.
// `rows` has 2 * kDotBatchSize entries, and the second half are prefetched.
template <class T>
KGFAST_INLINE void compute_lane_dots(const float* a, const T* const* rows, int64_t width, Vec* sums) {
  constexpr int kElementsPerLine = kCacheLineBytes / sizeof(T);
  Vec accumulators[kDotBatchSize] = {};
  const auto add_products = [&](int64_t column, auto lanes, bool starts_line) KGFAST_ALWAYS_INLINE {
    const Vec a_vector = load_vector(a + column, lanes);
#pragma GCC unroll 8
    for (int k = 0; k < kDotBatchSize; ++k) {
      if (starts_line) __builtin_prefetch(rows[k + kDotBatchSize] + column);
      accumulators[k] += a_vector * load_vector(rows[k] + column, lanes);
    }
  };
  int64_t column = 0;
  for (; column + kElementsPerLine <= width; column += kElementsPerLine) {
#pragma GCC unroll 8
    for (int offset = 0; offset < kElementsPerLine; offset += kLanes)
      add_products(column + offset, AllLanes{}, offset == 0);
  }
  for (; column + kLanes <= width; column += kLanes) add_products(column, AllLanes{}, true);
  if (column < width) add_products(column, static_cast<int>(width - column), true);
#pragma GCC unroll 8
  for (int k = 0; k < kDotBatchSize; ++k) sums[k] = accumulators[k];
}

// Sums `count` rows, one tile at a time. add_row(tile, index, sums) adds a row, and store_sums(tile, sums) gets the
// result.
template <class AddRow, class StoreSums>
KGFAST_INLINE void sum_rows(int64_t width, int count, AddRow add_row, StoreSums store_sums) {
  for_each_tile(width, [&](auto tile) KGFAST_ALWAYS_INLINE {
    Vec sums[decltype(tile)::kVectors] = {};
    for (int index = 0; index < count; ++index) add_row(tile, index, sums);
    store_sums(tile, sums);
  });
}

// Sets each vector of `row` to get_value(tile, k).
template <class GetValue>
KGFAST_INLINE void assign_row(float* row, int64_t width, GetValue get_value) {
  for_each_tile(width, [&](auto tile) {
    Vec values[decltype(tile)::kVectors];
    tile.for_each_vector([&](int k) { values[k] = get_value(tile, k); });
    tile.store(row, values);
  });
}

template <class TileType, class T>
KGFAST_INLINE void add_scaled(TileType tile, Vec* sums, float weight, const T* row) {
  tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { sums[k] += weight * tile.load(row, k); });
}

}  // namespace kgfast::KGFAST_ISA
