// The gather for narrow heads. One tile spans several heads, so that an edge is looked up once for all of them.
#pragma once

#include "cpu/work_item.h"

namespace kgfast::KGFAST_ISA {

// log2 of the number of vectors in a head, or -1 if heads are not 1, 2 or 4 whole vectors that fill tiles of four.
KGFAST_INLINE int get_log2_head_vectors(const WeightedEdges& edges) {
  if (edges.heads == 1 || edges.heads * edges.width % (4 * kLanes) != 0) return -1;
  return edges.width == kLanes ? 0 : edges.width == 2 * kLanes ? 1 : edges.width == 4 * kLanes ? 2 : -1;
}

template <int kCount>
struct HeadsTile : Tile<kCount, AllLanes> {
  int log2_head_vectors;

  int64_t first_head() const { return this->column / kLanes >> log2_head_vectors; }

  // Sets sums[k] to the sum of the lanes of get_term(j) over the vectors j in the same head as k. `sums` has kLanes
  // floats.
  template <class GetTerm>
  KGFAST_ALWAYS_INLINE void sum_heads(float* sums, GetTerm get_term) const {
    Vec terms[kCount];
    this->for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { terms[k] = get_term(k); });
    Vec total = reduce_sum(sum_interleaved<kCount>(terms), kCount);
    if (log2_head_vectors > 0) total += shuffle_xor<1>(total);
    if (log2_head_vectors > 1) total += shuffle_xor<2>(total);
    store_vector(sums, total);
    // A scalar is broadcast from memory for free, but from a register only by a shuffle, and those are the bottleneck.
    asm("" : "+m"(*reinterpret_cast<float (*)[kLanes]>(sums)));
  }
};

// For each tile, add_edge(tile, position, sums) adds one edge. The sums are stored in the item's row of `out`, or for a
// chunk of a hub, in its row of `edges.partials`.
template <class Out, class AddEdge>
KGFAST_INLINE void sum_narrow_heads(const WeightedEdges& edges, const WorkItem& item, Out* out, AddEdge add_edge) {
  const int64_t stride = edges.heads * edges.width;
  const auto sum_tile = [&](auto tile) KGFAST_ALWAYS_INLINE {
    Vec sums[decltype(tile)::kVectors] = {};
    for (int64_t position = item.begin; position < item.begin + item.edge_count; ++position)
      add_edge(tile, position, sums);
    if (!out) return;
    item.chunk < 0 ? tile.store(out + item.row * stride, sums) : tile.store(edges.partials + item.chunk * stride, sums);
  };
  const int log2_head_vectors = get_log2_head_vectors(edges);
  int64_t column = 0;
  for (; column + 8 * kLanes <= stride; column += 8 * kLanes) sum_tile(HeadsTile<8>{{column, {}}, log2_head_vectors});
  if (column < stride) sum_tile(HeadsTile<4>{{column, {}}, log2_head_vectors});
}

template <class T, Compose kCompose, bool kWeightGrad>
static void gather_narrow_heads(const GatherArgs& args, const WorkItem& item) {
  const WeightedEdges edges = args.edges;
  const EdgeOrder& order = edges.order;
  const HeadRows<T> table(edges, args.table, 0);
  const HeadRows<float> relations(edges, edges.relation, 0);
  const T* row_values = kWeightGrad ? HeadRows<T>(edges, args.row_values, 0)[item.row] : nullptr;
  const bool backward = kWeightGrad || args.backward;

  sum_narrow_heads(
      edges, item, static_cast<T*>(args.out), [&](auto tile, int64_t position, Vec* sums) KGFAST_ALWAYS_INLINE {
        const auto get_weight_offset = [&](int64_t edge_position) {
          return (backward ? order.edge[edge_position] : edge_position) * edges.heads + tile.first_head();
        };
        const int64_t prefetch_position = get_prefetch_position(order, position);
        const T* row = table[order.neighbor[position]];
        const float* relation = kCompose == Compose::kNone ? nullptr : relations[order.extra[position]];
        const float* weights = edges.weights + get_weight_offset(position);
        tile.prefetch(table[order.neighbor[prefetch_position]]);
        if (backward) __builtin_prefetch(edges.weights + get_weight_offset(prefetch_position));
        if (kWeightGrad) __builtin_prefetch(args.grad_weights + get_weight_offset(prefetch_position), 1);

        float relation_scales[kLanes];
        if constexpr (kCompose == Compose::kHouseholder)
          tile.sum_heads(relation_scales, [&](int k) KGFAST_ALWAYS_INLINE {
            return -edges.householder_scale * tile.load(row, k) * tile.load(relation, k);
          });
        const auto add_edge = [&](int k) KGFAST_ALWAYS_INLINE {
          Vec message = tile.load(row, k);
          Vec dot_operand = kWeightGrad ? tile.load(row_values, k) : Vec{};
          if constexpr (kCompose == Compose::kAdd) (backward ? dot_operand : message) += tile.load(relation, k);
          if constexpr (kCompose == Compose::kMultiply) message *= tile.load(relation, k);
          if constexpr (kCompose == Compose::kHouseholder) message += relation_scales[k] * tile.load(relation, k);
          sums[k] += weights[k >> tile.log2_head_vectors] * message;
          return message * dot_operand;
        };
        if constexpr (kWeightGrad) {
          float weight_grads[kLanes];
          tile.sum_heads(weight_grads, add_edge);
          float* destination = args.grad_weights + get_weight_offset(position);
          tile.for_each_vector(
              [&](int k) KGFAST_ALWAYS_INLINE { destination[k >> tile.log2_head_vectors] = weight_grads[k]; });
        } else {
          tile.for_each_vector(add_edge);
        }
      });
}

template <class T, Compose kCompose>
static void compute_narrow_relation_grad(const RelationGradArgs& args, const WorkItem& item) {
  const WeightedEdges edges = args.edges;
  const EdgeOrder& order = edges.order;
  const HeadRows<T> grads(edges, args.grad, 0);
  const HeadRows<T> values(edges, args.value, 0);
  const float* relation = HeadRows<float>(edges, edges.relation, 0)[item.row];

  sum_narrow_heads(edges, item, args.out, [&](auto tile, int64_t position, Vec* sums) KGFAST_ALWAYS_INLINE {
    const auto get_weights = [&](int64_t edge_position) {
      return edges.weights + order.edge[edge_position] * edges.heads + tile.first_head();
    };
    const int64_t prefetch_position = get_prefetch_position(order, position);
    const T* grad = grads[order.neighbor[position]];
    const T* value = values[order.extra[position]];
    const float* weights = get_weights(position);
    __builtin_prefetch(get_weights(prefetch_position));
    tile.prefetch(grads[order.neighbor[prefetch_position]]);
    if (kCompose != Compose::kAdd) tile.prefetch(values[order.extra[prefetch_position]]);

    float grad_dots[kLanes];
    float value_dots[kLanes];
    if constexpr (kCompose == Compose::kHouseholder) {
      const auto get_scaled_relation = [&](int k) KGFAST_ALWAYS_INLINE {
        return -edges.householder_scale * tile.load(relation, k);
      };
      tile.sum_heads(grad_dots,
                     [&](int k) KGFAST_ALWAYS_INLINE { return tile.load(grad, k) * get_scaled_relation(k); });
      tile.sum_heads(value_dots,
                     [&](int k) KGFAST_ALWAYS_INLINE { return tile.load(value, k) * get_scaled_relation(k); });
    }
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
      Vec term = tile.load(grad, k);
      if constexpr (kCompose == Compose::kMultiply) term *= tile.load(value, k);
      if constexpr (kCompose == Compose::kHouseholder) term = value_dots[k] * term + grad_dots[k] * tile.load(value, k);
      sums[k] += weights[k >> tile.log2_head_vectors] * term;
    });
  });
}

}  // namespace kgfast::KGFAST_ISA
