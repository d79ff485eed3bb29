// Rows of any width, distributed over a thread group. A tile is the columns that the group holds in registers at one
// time, and a fragment is one thread's kFragmentSize elements of a tile. A wide row has several tiles.
#pragma once

#include "cuda/thread_group.cuh"

namespace kgfast::cuda {

constexpr int kFragmentSize = 8;

// A row that does not exist loads as zeros. The flag, unlike a null pointer, does not wait for the row's index to load.
template <class T>
struct Row {
  const T* data;
  bool exists = true;
};

// A row that loads as zero in the columns where `argmax` is not `position`.
template <class T>
struct ArgmaxMaskedRow {
  Row<T> row;
  Row<int32_t> argmax;
  int position;
};

struct IndexFragment {
  int32_t values[kFragmentSize];
};

struct Fragment {
  float values[kFragmentSize];

  KGFAST_DEVICE void add(float weight, const Fragment& other) {
    unroll_loop<kFragmentSize>([&](int k) { values[k] += weight * other.values[k]; });
  }
  KGFAST_DEVICE void scale(float factor) {
    unroll_loop<kFragmentSize>([&](int k) { values[k] *= factor; });
  }
  KGFAST_DEVICE void multiply(const Fragment& other) {
    unroll_loop<kFragmentSize>([&](int k) { values[k] *= other.values[k]; });
  }
  KGFAST_DEVICE float dot(const Fragment& other) const {
    float sum = 0.0f;
    unroll_loop<kFragmentSize>([&](int k) { sum += values[k] * other.values[k]; });
    return sum;
  }
};

// The number of elements of type T in a 128-bit load.
template <class T>
constexpr int kElementsPerLoad = 16 / sizeof(T);

// A fragment's bits as loaded. Conversion to float is deferred, because it would stall until the load completes.
template <class T, int kVectorWidth>
struct RawFragment {
  static constexpr int kElementsPerWord = kVectorWidth > 1 ? 4 / sizeof(T) : 1;
  uint32_t words[kFragmentSize / kElementsPerWord];

  KGFAST_DEVICE Fragment to_fragment() const {
    Fragment result;
    unroll_loop<kFragmentSize>([&](int k) {
      result.values[k] = decode_float(words[k / kElementsPerWord] >> (16 * (k % kElementsPerWord)), T{});
    });
    return result;
  }
};

template <class T, int kVectorWidth>
struct MaskedRawFragment {
  RawFragment<T, kVectorWidth> row;
  RawFragment<int32_t, kVectorWidth> argmax;
  int position;

  KGFAST_DEVICE Fragment to_fragment() const {
    Fragment result = row.to_fragment();
    unroll_loop<kFragmentSize>(
        [&](int k) { result.values[k] = argmax.words[k] == uint32_t(position) ? result.values[k] : 0.0f; });
    return result;
  }
};

// A thread accesses kVectorWidth consecutive columns at a time: 128 bits if the row's width allows that, and otherwise
// one element.
template <int kVectorWidth>
struct Tile {
  // The number of rows whose loads are issued before the first is used, to hide memory latency.
  static constexpr int kRowsInFlight = kVectorWidth > 1 ? 4 : 2;

  ThreadGroup group;
  int width;      // of the row
  int start = 0;  // the tile's first column

  KGFAST_DEVICE int span() const { return kFragmentSize << group.log2_size; }
  KGFAST_DEVICE bool exists() const { return start < width; }
  KGFAST_DEVICE bool covers_row() const { return width <= span(); }
  KGFAST_DEVICE Tile next() const { return {group, width, start + span()}; }

  // The column of element `k` of this thread's fragment. Adjacent threads have adjacent vectors, so accesses coalesce:
  // vector k / kVectorWidth of the fragment is vector (k / kVectorWidth) * group size + thread rank of the tile.
  KGFAST_DEVICE int get_column(int k) const {
    return start + ((k / kVectorWidth << group.log2_size) + group.thread_rank()) * kVectorWidth + k % kVectorWidth;
  }

  // Loads this thread's fragment of `row`. Columns beyond the row's end are zero.
  template <class T>
  KGFAST_DEVICE RawFragment<T, kVectorWidth> load_raw(Row<T> row) const {
    constexpr int kElementsPerAccess = kVectorWidth > 1 ? kElementsPerLoad<T> : 1;
    RawFragment<T, kVectorWidth> result = {};
    unroll_loop<kFragmentSize / kElementsPerAccess>([&](int access) {
      const int first_column = get_column(access * kElementsPerAccess);
      if (!row.exists || first_column >= width) return;
      if constexpr (kVectorWidth > 1) {
        load_128(row.data + first_column, result.words + 4 * access);
      } else {
        result.words[access] = load_bits(row.data + first_column);
      }
    });
    return result;
  }

  template <class T>
  KGFAST_DEVICE MaskedRawFragment<T, kVectorWidth> load_raw(ArgmaxMaskedRow<T> masked) const {
    return {load_raw(masked.row), load_raw(masked.argmax), masked.position};
  }

  template <class RowType>
  KGFAST_DEVICE Fragment load(RowType row) const {
    return load_raw(row).to_fragment();
  }

  // Converts `fragment` to T and stores it in `row`. Columns beyond the row's end are skipped.
  template <class T, class FragmentType>
  KGFAST_DEVICE void store(T* row, const FragmentType& fragment) const {
    constexpr int kElementsPerAccess = kVectorWidth > 1 ? kElementsPerLoad<T> : 1;
    unroll_loop<kFragmentSize / kElementsPerAccess>([&](int access) {
      const int first_column = get_column(access * kElementsPerAccess);
      if (first_column >= width) return;
      if constexpr (kVectorWidth > 1) {
        constexpr int kElementsPerWord = kElementsPerAccess / 4;
        uint32_t words[4] = {};  // each holds one 32-bit element, or two 16-bit elements
        unroll_loop<kElementsPerAccess>([&](int k) {
          words[k / kElementsPerWord] |= encode_bits(fragment.values[access * kElementsPerAccess + k], T{})
                                         << (16 * (k % kElementsPerWord));
        });
        store_128(row + first_column, words);
      } else {
        store_element(row + first_column, fragment.values[access]);
      }
    });
  }

  // This thread's partial sum of a . b, from this tile to the row's end.
  template <class A, class B>
  KGFAST_DEVICE float compute_partial_dot(A a, B b) const {
    float sum = 0.0f;
    for (Tile tile = *this; tile.exists(); tile = tile.next()) sum += tile.load(a).dot(tile.load(b));
    return sum;
  }
};

// Calls body(T{}, tile) with the first tile of a row of `width` elements of `dtype`.
template <class Body>
static void dispatch_tile(DType dtype, int64_t width, Body body) {
  const ThreadGroup group = ThreadGroup::create_with_min_size(divide_up(width, kFragmentSize));
  dispatch_element_type(dtype, [&](auto element) {
    constexpr int kVectorWidth = kElementsPerLoad<decltype(element)>;
    if (width % kVectorWidth == 0) return body(element, Tile<kVectorWidth>{group, int(width)});
    body(element, Tile<1>{group, int(width)});
  });
}

}  // namespace kgfast::cuda
