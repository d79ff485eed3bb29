// Softmax over short segments of an [edges, heads] array, a whole vector at a time.
#pragma once

#include "cpu/parallel.h"

namespace kgfast::KGFAST_ISA {

// The sum of get_term(index) over [begin, end). Summing in blocks keeps the rounding error of a hub's sum small.
template <class GetTerm>
KGFAST_INLINE auto sum_terms(int64_t begin, int64_t end, GetTerm get_term) {
  constexpr int64_t kTermsPerBlock = 256;
  decltype(get_term(begin)) total = {};
  do {
    decltype(total) block = {};
    for (const int64_t stop = minimum(begin + kTermsPerBlock, end); begin < stop; ++begin) block += get_term(begin);
    total += block;
  } while (begin < end);
  return total;
}

// The location of one vector of a segment. With kMasked, only its first `lanes` lanes, possibly none, belong to the
// segment. With kBounded, a full vector at `offset` may extend beyond `limit`, the end of this thread's elements.
template <bool kMasked, bool kBounded = false>
struct VectorAccess {
  int64_t offset;
  int lanes = kLanes;
  int64_t limit = 0;

  template <class T>
  KGFAST_ALWAYS_INLINE Vec load(const T* array) const {
    return !kBounded || offset + kLanes <= limit ? load_vector(array + offset) : load_vector(array + offset, lanes);
  }

  KGFAST_ALWAYS_INLINE Vec apply_mask(Vec v, float fill) const {
    return kMasked ? keep_first_lanes(v, lanes, fill) : v;
  }

  // A masked store is slow, so the unused lanes overwrite elements that this thread will write later.
  template <class T>
  KGFAST_ALWAYS_INLINE void store(T* array, Vec v) const {
    !kBounded || offset + kLanes <= limit ? store_vector(array + offset, v) : store_vector(array + offset, v, lanes);
  }
};

// The vectors that cover one segment, or a subset of its heads.
struct SegmentVectors {
  int64_t offset;          // of the first vector
  int64_t step;            // between vectors
  int64_t unmasked_count;  // of leading vectors that need no mask
  int64_t count;           // of all vectors
  int64_t limit;           // as in VectorAccess
  int lanes;               // in use in a masked vector other than the last
  int last_lanes;          // in use in the last vector
  int lane_stride;         // between lanes of the same head

  KGFAST_ALWAYS_INLINE VectorAccess<true, true> get_masked_access(int64_t vector) const {
    return {offset + vector * step, vector + 1 < count ? lanes : last_lanes, limit};
  }

  template <class Body>
  KGFAST_ALWAYS_INLINE void for_each_vector(Body body) const {
    for (int64_t vector = 0; vector < unmasked_count; ++vector) body(VectorAccess<false>{offset + vector * step});
    for (int64_t vector = unmasked_count; vector < count; ++vector) body(get_masked_access(vector));
  }

  template <class GetTerm>
  KGFAST_ALWAYS_INLINE Vec sum_over_segment(GetTerm get_term) const {
    const auto get_unmasked_term = [&](int64_t vector) KGFAST_ALWAYS_INLINE {
      return get_term(VectorAccess<false>{offset + vector * step});
    };
    const auto get_masked_term = [&](int64_t vector) KGFAST_ALWAYS_INLINE {
      return get_masked_access(vector).apply_mask(get_term(get_masked_access(vector)), 0.0f);
    };
    return reduce_sum(
        sum_terms(0, unmasked_count, get_unmasked_term) + sum_terms(unmasked_count, count, get_masked_term),
        lane_stride);
  }
};

// A short segment, padded to kVectors vectors so that its loops have a constant trip count and no misprediction.
struct ShortSegmentVectors {
  static constexpr int kVectors = 2;
  static constexpr int kElements = kVectors * kLanes;
  int64_t offset;
  int elements;
  int lane_stride;

  template <class Body>
  KGFAST_ALWAYS_INLINE void for_each_vector(Body body) const {
#pragma GCC unroll 4
    for (int k = 0; k < kVectors; ++k) body(VectorAccess<true>{offset + k * kLanes, elements - k * kLanes});
  }

  template <class GetTerm>
  KGFAST_ALWAYS_INLINE Vec sum_over_segment(GetTerm get_term) const {
    Vec total = {};
    for_each_vector([&](auto access) KGFAST_ALWAYS_INLINE { total += access.apply_mask(get_term(access), 0.0f); });
    return reduce_sum(total, lane_stride);
  }
};

// Whether several edges fill a vector exactly.
KGFAST_INLINE bool can_pack_edges(int64_t heads) { return heads < kLanes && (heads & (heads - 1)) == 0; }

// Calls body(vectors) on the [edges, heads] segment at `offset`: once if several edges are packed into a vector, and
// otherwise once for every kLanes heads. `body` has one call site, so that it is inlined only once.
template <class Body>
KGFAST_INLINE void for_each_long_segment(int64_t offset, int64_t edges, int64_t heads, int64_t limit, Body body) {
  const bool is_packed = can_pack_edges(heads);
  // The last heads come first, because their unused lanes overwrite the first heads of the next edge.
  for (int64_t head = (heads - 1) & -kLanes; head >= 0; head -= kLanes) {
    const int lanes = static_cast<int>(minimum<int64_t>(kLanes, heads - head));
    const int64_t elements = edges * heads;
    const int64_t last_vector = (elements - 1) / kLanes;
    // A short segment is masked throughout, as in a ShortSegmentVectors, so that its rounding does not depend on its
    // offset.
    const int64_t unmasked_count = elements <= ShortSegmentVectors::kElements ? 0 : last_vector;
    body(is_packed
             ? SegmentVectors{offset, kLanes, unmasked_count, last_vector + 1, limit, kLanes,
                              int(elements - last_vector * kLanes), int(heads)}
             : SegmentVectors{offset + head, heads, lanes == kLanes ? edges : 0, edges, limit, lanes, lanes, kLanes});
  }
}

// Calls body(vectors) on each non-empty segment in [first, last). Offsets are relative to the start of segment `first`.
template <class Index, class Body>
KGFAST_INLINE void for_each_segment(const Index* ptr, int64_t first, int64_t last, int64_t heads, Body body) {
  const int64_t start = ptr[first];
  const int64_t limit = (ptr[last] - start) * heads;
  const int64_t max_short_edges = can_pack_edges(heads) ? ShortSegmentVectors::kElements / heads : -1;
  for (int64_t segment = first; segment < last; ++segment) {
    const int64_t offset = (ptr[segment] - start) * heads;
    const int64_t edges = ptr[segment + 1] - ptr[segment];
    if (edges <= max_short_edges && offset + ShortSegmentVectors::kElements <= limit) {
      heads == 1 ? body(ShortSegmentVectors{offset, int(edges), 1})
                 : body(ShortSegmentVectors{offset, int(edges * heads), int(heads)});
    } else if (edges > 0) {
      for_each_long_segment(offset, edges, heads, limit, body);
    }
  }
}

constexpr int64_t kBlockElements = 4096;

// Calls body(first, last) on blocks: ranges of segments that have at most kBlockElements elements, or are one segment.
template <class Index, class Body>
KGFAST_INLINE void for_each_block(const Index* ptr, int64_t first, int64_t last, int64_t heads, Body body) {
  while (first < last) {
    const int64_t fitting_count = find_lower_bound(last - first, ptr[first] + kBlockElements / heads + 1,
                                                   [&](int64_t segment) { return ptr[first + segment + 1]; });
    const int64_t next = first + (fitting_count ? fitting_count : 1);
    body(first, next);
    first = next;
  }
}

// get_softmax_shift of each head's maximum, in that head's lanes.
template <class VectorsType, class T>
KGFAST_INLINE Vec compute_shifts(const VectorsType& vectors, const T* scores) {
  Vec max = splat(kMinusInfinity);
  vectors.for_each_vector([&](auto access) KGFAST_ALWAYS_INLINE {
    max = maximum(max, access.apply_mask(access.load(scores), kMinusInfinity));
  });
  max = reduce_max(max, vectors.lane_stride);
  return max == kMinusInfinity ? Vec{} : max;
}

// Stores get_exps(access) divided by its sum over the segment. It calls get_exps twice for each vector.
template <class VectorsType, class T, class GetExps>
KGFAST_INLINE void store_normalized(const VectorsType& vectors, T* out, GetExps get_exps) {
  const Vec sum = vectors.sum_over_segment(get_exps);
  const Vec scale = sum == 0.0f ? Vec{} : 1.0f / sum;
  vectors.for_each_vector([&](auto access) KGFAST_ALWAYS_INLINE { access.store(out, scale * get_exps(access)); });
}

// The softmax of one block from for_each_block. `scores` and `out` point at the block's start, and must not overlap.
template <class T, class Index>
static void compute_block_softmax(const T* scores, T* out, const Index* ptr, int64_t first, int64_t last,
                                  int64_t heads) {
  const int64_t elements = (ptr[last] - ptr[first]) * heads;
  if (elements > kBlockElements)
    return for_each_long_segment(0, ptr[last] - ptr[first], heads, elements,
                                 [&](const auto vectors) KGFAST_ALWAYS_INLINE {
                                   const Vec shift = compute_shifts(vectors, scores);
                                   store_normalized(vectors, out, [&](auto access) KGFAST_ALWAYS_INLINE {
                                     return exp_nonpositive(access.load(scores) - shift);
                                   });
                                 });

  // In a separate pass, the exponentials use every lane and do not stall on a segment's maximum.
  float exps[kBlockElements + kLanes];
  for_each_segment(ptr, first, last, heads, [&](const auto vectors) KGFAST_ALWAYS_INLINE {
    const Vec shift = compute_shifts(vectors, scores);
    vectors.for_each_vector([&](auto access) KGFAST_ALWAYS_INLINE { access.store(exps, access.load(scores) - shift); });
  });
  store_vector(exps + elements, Vec{});
  for (int64_t offset = 0; offset < elements; offset += kLanes)
    store_vector(exps + offset, exp_nonpositive(load_vector(exps + offset)));
  for_each_segment(ptr, first, last, heads, [&](const auto vectors) KGFAST_ALWAYS_INLINE {
    store_normalized(vectors, out, [&](auto access) KGFAST_ALWAYS_INLINE { return access.load(exps); });
  });
}

}  // namespace kgfast::KGFAST_ISA
