// SIMD vectors span the keys, one panel of kPanelWidth keys at a time, so each nonzero of a query is eight
// multiply-adds. Every multiply-add loads from the dense operand, so that is processed in blocks of kBlockRows rows
// that fit in L1.
#include "core/sparse_products.h"

#include <new>

#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace kgfast::KGFAST_ISA {

using PanelTile = Tile<8, AllLanes>;
constexpr int kPanelWidth = PanelTile::kVectors * kLanes;
constexpr int64_t kBlockRows = (24 << 10) / (kPanelWidth * sizeof(float));
// Each partition of the panels has its own partial sum of the query's gradient. Their number is independent of the
// thread count, so results are too.
constexpr int64_t kMaxPartitions = 16;
constexpr int kDotsPerStep = 4;

template <class T>
struct AlignedBuffer {
  static constexpr std::align_val_t kAlignment{kCacheLineBytes};
  T* const data;

  explicit AlignedBuffer(int64_t count) : data(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  AlignedBuffer(const AlignedBuffer&) = delete;
  ~AlignedBuffer() { ::operator delete(data, kAlignment); }
};

struct Entry {
  int32_t offset;  // of the dense operand's row, within its block
  float value;
};

// A matrix's nonzeros, by block of columns and then by row. kDotsPerStep entries follow the last, so that reads may
// overrun.
struct BlockedSparseMatrix {
  const int64_t rows;
  const int64_t blocks;
  const AlignedBuffer<int64_t> ptr;
  const AlignedBuffer<Entry> entries;

  template <class GetValue>
  BlockedSparseMatrix(int64_t rows, int64_t columns, int64_t max_nonzeros, GetValue get_value)
      : rows(rows),
        blocks(divide_up(columns, kBlockRows)),
        ptr(blocks * rows + 1),
        entries(max_nonzeros + kDotsPerStep) {
    ptr.data[0] = 0;
    int64_t count = 0;
    for (int64_t block = 0; block < blocks; ++block) {
      const int size = static_cast<int>(minimum(kBlockRows, columns - block * kBlockRows));
      for (int64_t row = 0; row < rows; ++row) {
        for (int index = 0; index < size; ++index) {
          // Branchless compaction: a zero is overwritten by the next entry.
          const float value = get_value(row, block * kBlockRows + index);
          entries.data[count] = {index * kPanelWidth, value};
          count += value != 0.0f;
        }
        ptr.data[block * rows + row + 1] = count;
      }
    }
    for (int padding = 0; padding < kDotsPerStep; ++padding) entries.data[count + padding] = {};
  }

  // Calls body(block, row, first, last) with the range of each row's entries in each block.
  template <class Body>
  KGFAST_ALWAYS_INLINE void for_each_row(Body body) const {
    const int64_t* next = ptr.data;
    for (int64_t block = 0; block < blocks; ++block)
      for (int64_t row = 0; row < rows; ++row, ++next) body(block, row, next[0], next[1]);
  }
};

static int64_t count_nonzeros(const SparseOperands& operands) {
  int64_t count = 0;
  for (int64_t index = 0; index < operands.rows * operands.width; ++index) count += operands.query[index] != 0.0f;
  return count;
}

static BlockedSparseMatrix compress_query(const SparseOperands& operands, int64_t count) {
  return {operands.rows, operands.width, count,
          [=](int64_t row, int64_t index) { return operands.query[row * operands.width + index]; }};
}

// out[rows, kPanelWidth] = sparse dense[columns, kPanelWidth]
static void multiply_sparse_dense(const BlockedSparseMatrix& sparse, const float* dense, float* out) {
  const Entry* entries = sparse.entries.data;
  sparse.for_each_row([=](int64_t block, int64_t row, int64_t first, int64_t last) KGFAST_ALWAYS_INLINE {
    const PanelTile panel_tile{0, {}};
    const float* rows = dense + block * kBlockRows * kPanelWidth;
    Vec sums[PanelTile::kVectors] = {};
    if (block)
      panel_tile.for_each_vector([&](int k)
                                     KGFAST_ALWAYS_INLINE { sums[k] = panel_tile.load(out + row * kPanelWidth, k); });
    for (int64_t index = first; index < last; ++index)
      add_scaled(panel_tile, sums, entries[index].value, rows + entries[index].offset);
    panel_tile.store(out + row * kPanelWidth, sums);
  });
}

// Adds left[row] . right[column] to sums[i] for each nonzero i at (row, column). Rows are kPanelWidth wide.
static void add_dots(const BlockedSparseMatrix& sparse, const float* left, const float* right, float* sums) {
  typedef float Dots __attribute__((vector_size(4 * kDotsPerStep)));
  const Entry* entries = sparse.entries.data;
  sparse.for_each_row([=](int64_t block, int64_t row, int64_t first, int64_t last) KGFAST_ALWAYS_INLINE {
    const PanelTile panel_tile{0, {}};
    const float* rows = right + block * kBlockRows * kPanelWidth;
    Vec left_vectors[PanelTile::kVectors];
    panel_tile.for_each_vector(
        [&](int k) KGFAST_ALWAYS_INLINE { left_vectors[k] = panel_tile.load(left + row * kPanelWidth, k); });
    for (int64_t index = first; index < last; index += kDotsPerStep) {
      Vec dots[kDotsPerStep] = {};
#pragma GCC unroll 4
      for (int dot_index = 0; dot_index < kDotsPerStep; ++dot_index)
        panel_tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
          dots[dot_index] += left_vectors[k] * panel_tile.load(rows + entries[index + dot_index].offset, k);
        });
      // Lane i is the dot product of entry `index + i`, or zero beyond the row's last entry.
      const Vec new_dots = keep_first_lanes(reduce_sum(sum_interleaved<kDotsPerStep>(dots), kDotsPerStep),
                                            static_cast<int>(last - index), 0.0f);
      const Dots total = load_raw<Dots>(sums + index) + load_raw<Dots>(&new_dots);
      __builtin_memcpy(sums + index, &total, sizeof total);
    }
  });
}

// Transposes a [kLanes, kLanes] matrix in registers, by swapping the off-diagonal blocks of each size in turn.
template <int kDistance = kLanes / 2>
KGFAST_INLINE void transpose_square(Vec* square) {
  if constexpr (kDistance > 0) {
    const auto is_high = (get_lane_indices() & kDistance) != 0;
#pragma GCC unroll 16
    for (int low = 0; low < kLanes; ++low) {
      if (low & kDistance) continue;
      const Vec first = square[low];
      const Vec second = square[low + kDistance];
      square[low] = is_high ? shuffle_xor<kDistance>(second) : first;
      square[low + kDistance] = is_high ? second : shuffle_xor<kDistance>(first);
    }
    transpose_square<kDistance / 2>(square);
  }
}

// Calls body(key, channel, lanes) on the squares of kLanes that cover a panel of keys, as in a Tile.
template <class Body>
KGFAST_INLINE void for_each_square(int64_t width, Body body) {
  for (int key = 0; key < kPanelWidth; key += kLanes) {
    int64_t channel = 0;
    for (; channel + kLanes <= width; channel += kLanes) body(key, channel, AllLanes{});
    if (channel < width) body(key, channel, static_cast<int>(width - channel));
  }
}

// A partition's scratch for the keys [first_key, first_key + kPanelWidth).
struct Panel {
  const SparseOperands& operands;
  int64_t first_key;
  float* key_panel;   // [width, kPanelWidth]: the keys or their gradient, transposed
  float* tile_panel;  // [rows, kPanelWidth]: those keys' columns of the tile

  int64_t key_count() const { return minimum<int64_t>(kPanelWidth, operands.key_count - first_key); }
  int64_t column_count() const { return minimum<int64_t>(kPanelWidth, operands.columns - first_key); }

  void load_keys() const {
    const int64_t width = operands.width;
    const int64_t count = key_count();
    const float* source = operands.keys + first_key * width;
    for_each_square(width, [&](int key, int64_t channel, auto lanes) KGFAST_ALWAYS_INLINE {
      Vec square[kLanes];
      for (int k = 0; k < kLanes; ++k)
        square[k] = key + k < count ? load_vector(source + (key + k) * width + channel, lanes) : Vec{};
      transpose_square(square);
      for (int k = 0; k < kLanes; ++k) store_vector(key_panel + (channel + k) * kPanelWidth + key, square[k]);
    });
  }

  void add_to_keys(float* grad_keys) const {
    const int64_t width = operands.width;
    const int64_t count = key_count();
    for_each_square(width, [&](int key, int64_t channel, auto lanes) KGFAST_ALWAYS_INLINE {
      Vec square[kLanes];
      for (int k = 0; k < kLanes; ++k) square[k] = load_vector(key_panel + (channel + k) * kPanelWidth + key);
      transpose_square(square);
      for (int k = 0; k < kLanes; ++k) {
        if (key + k >= count) continue;
        float* destination = grad_keys + (first_key + key + k) * width + channel;
        store_vector(destination, load_vector(destination, lanes) + square[k], lanes);
      }
    });
  }

  void load_tile(const float* tile, const float* scale) const {
    constexpr int64_t kRowPrefetchDistance = 8;
    const int64_t count = column_count();
    for (int64_t row = 0; row < operands.rows; ++row) {
      const float* source = tile + row * operands.columns + first_key;
      if (row + kRowPrefetchDistance < operands.rows)
        PanelTile{0, {}}.prefetch(source + kRowPrefetchDistance * operands.columns);
      for (int index = 0; index < kPanelWidth; index += kLanes)
        store_vector(tile_panel + row * kPanelWidth + index,
                     index < count ? scale[row] * load_vector(source + index) : Vec{});
    }
  }

  void store_tile(float* tile) const {
    const int64_t count = column_count();
    const bool is_aligned = reinterpret_cast<uintptr_t>(tile) % sizeof(Vec) == 0;
    for (int64_t row = 0; row < operands.rows; ++row) {
      float* destination = tile + row * operands.columns + first_key;
      for (int index = 0; index < count; index += kLanes) {
        const Vec logits = load_vector(tile_panel + row * kPanelWidth + index);
        is_aligned ? stream_vector(destination + index, logits) : store_vector(destination + index, logits);
      }
    }
    finish_streaming();
  }
};

static int64_t get_partition_count(const SparseOperands& operands) {
  return minimum(divide_up(operands.key_count, kPanelWidth), kMaxPartitions);
}

// Calls body(partition, panel) on every panel.
template <class Body>
static void for_each_panel(const SparseOperands& operands, const Context& context, Body body) {
  const int64_t panel_count = divide_up(operands.key_count, kPanelWidth);
  const int64_t partition_count = get_partition_count(operands);
  const int64_t key_panel_size = divide_up(operands.width, kLanes) * kLanes * kPanelWidth;
  const int64_t partition_size = key_panel_size + operands.rows * kPanelWidth;
  const AlignedBuffer<float> scratch(partition_count * partition_size);
  parallel_for_slices(context, partition_count, operands.rows * operands.width, [&](int64_t first, int64_t last) {
    float* slice_scratch = scratch.data + first * partition_size;
    for (int64_t partition = first; partition < last; ++partition)
      for (int64_t panel = panel_count * partition / partition_count;
           panel < panel_count * (partition + 1) / partition_count; ++panel)
        body(partition, Panel{operands, panel * kPanelWidth, slice_scratch, slice_scratch + key_panel_size});
  });
}

void compute_sparse_logits(const SparseLogitsArgs& args, const Context& context) {
  const BlockedSparseMatrix query = compress_query(args.operands, count_nonzeros(args.operands));
  for_each_panel(args.operands, context, [&](int64_t, const Panel& panel) {
    panel.load_keys();
    multiply_sparse_dense(query, panel.key_panel, panel.tile_panel);
    panel.store_tile(args.tile);
  });
}

void compute_sparse_grads(const SparseGradsArgs& args, const Context& context) {
  const SparseOperands operands = args.operands;
  const int64_t count = count_nonzeros(operands);
  const int64_t partition_count = get_partition_count(operands);
  const int64_t stride = count + kDotsPerStep;
  const BlockedSparseMatrix query = compress_query(operands, count);
  const BlockedSparseMatrix transposed(
      args.grad_keys ? operands.width : 0, operands.rows, count,
      [=](int64_t index, int64_t row) { return operands.query[row * operands.width + index]; });
  const AlignedBuffer<float> sums(args.grad_query ? partition_count * stride : 0);
  if (args.grad_query) __builtin_memset(sums.data, 0, partition_count * stride * sizeof(float));

  for_each_panel(operands, context, [&](int64_t partition, const Panel& panel) {
    panel.load_tile(args.tile, args.scale);
    if (args.grad_query) {
      panel.load_keys();
      add_dots(query, panel.tile_panel, panel.key_panel, sums.data + partition * stride);
    }
    if (args.grad_keys) {
      multiply_sparse_dense(transposed, panel.tile_panel, panel.key_panel);
      panel.add_to_keys(args.grad_keys);
    }
  });

  // Add the partitions' partial sums, and scatter them to the positions of the query's nonzeros.
  if (!args.grad_query) return;
  __builtin_memset(args.grad_query, 0, operands.rows * operands.width * sizeof(float));
  for (int64_t partition = 1; partition < partition_count; ++partition)
    for (int64_t index = 0; index < count; ++index) sums.data[index] += sums.data[partition * stride + index];
  if (partition_count == 0) return;
  query.for_each_row([&](int64_t block, int64_t row, int64_t first, int64_t last) {
    float* destination = args.grad_query + row * operands.width + block * kBlockRows;
    for (int64_t index = first; index < last; ++index)
      destination[query.entries.data[index].offset / kPanelWidth] = sums.data[index];
  });
}

}  // namespace kgfast::KGFAST_ISA
