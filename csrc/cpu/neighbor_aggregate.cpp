#include "core/neighbor_aggregate.h"

#include "cpu/work_item.h"

namespace kgfast::KGFAST_ISA {

void permute_edge_weights(const PermuteEdgeWeightsArgs& args, const Context& context) {
  const int32_t* ptr = args.by_target.ptr;
  // The copy of `args` is one that stores cannot alias.
  parallel_for_rows(context, ptr, args.by_target.rows, 2 * args.heads, [=](int64_t first, int64_t last) {
    const auto permute_range = [&](int64_t begin, int64_t end, float scale) KGFAST_ALWAYS_INLINE {
      if (args.heads == 1) {
        for (int64_t position = begin; position < end; ++position) permute_weight(args, position, 0, scale);
        return;
      }
      for (int64_t position = begin; position < end; ++position)
        for (int64_t head = 0; head < args.heads; ++head) permute_weight(args, position, head, scale);
    };
    if (!args.mean) return permute_range(ptr[first], ptr[last], 1.0f);
    for (int64_t row = first; row < last; ++row)
      permute_range(ptr[row], ptr[row + 1], 1.0f / float(ptr[row + 1] - ptr[row]));
  });
}

// The largest elements so far in one tile, and the positions of their edges.
template <class TileType>
struct RunningMax {
  Vec values[TileType::kVectors];
  IntVec argmax[TileType::kVectors];

  KGFAST_ALWAYS_INLINE RunningMax(TileType tile, float initial_value, int32_t position) {
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
      values[k] = splat(initial_value);
      argmax[k] = IntVec{} + position;
    });
  }

  KGFAST_ALWAYS_INLINE void update(int k, Vec candidate, IntVec position) {
    const IntVec is_greater = is_new_max(candidate, values[k]);
    values[k] = is_greater ? candidate : values[k];
    argmax[k] = is_greater ? position : argmax[k];
  }

  template <class T>
  KGFAST_ALWAYS_INLINE void store(TileType tile, T* out, int32_t* argmax_out, int64_t offset) const {
    tile.store(out + offset, values);
    tile.store(argmax_out + offset, argmax);
  }
};

template <class T, Compose kCompose>
static void gather_item_max(const GatherMaxArgs& args, const WorkItem& item, int64_t head) {
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const HeadRows<T> values(edges, args.value, head);
  const HeadRows<float> relations(edges, edges.relation, head);
  const auto get_value = [&](int64_t position) KGFAST_ALWAYS_INLINE { return values[order.neighbor[position]]; };
  const auto get_relation = [&](int64_t position) KGFAST_ALWAYS_INLINE { return relations[order.extra[position]]; };

  float relation_scales[kChunkEdges];  // compose(value) = value + relation_scale * relation
  if constexpr (kCompose == Compose::kHouseholder)
    for (int index = 0; index < item.edge_count; ++index) {
      const int64_t position = item.begin + index;
      relation_scales[index] = -edges.householder_scale * dot(get_value(position), get_relation(position), edges.width,
                                                              get_value(get_prefetch_position(order, position)));
    }

  const int64_t offset = ((item.chunk < 0 ? item.row : item.chunk) * edges.heads + head) * edges.width;
  for_each_tile(edges.width, [&](auto tile) KGFAST_ALWAYS_INLINE {
    // In a column where every message is -inf, the argmax is the first edge.
    RunningMax<decltype(tile)> running_max(tile, item.edge_count ? kMinusInfinity : 0.0f,
                                           item.edge_count ? int32_t(item.begin) : kNoArgmax);
    for (int index = 0; index < item.edge_count; ++index) {
      const int64_t position = item.begin + index;
      if (kCompose != Compose::kHouseholder) tile.prefetch(get_value(get_prefetch_position(order, position)));
      const float weight = edges.weights[position * edges.heads + head];
      tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
        Vec message = tile.load(get_value(position), k);
        if constexpr (kCompose == Compose::kAdd) message += tile.load(get_relation(position), k);
        if constexpr (kCompose == Compose::kMultiply) message *= tile.load(get_relation(position), k);
        if constexpr (kCompose == Compose::kHouseholder)
          message += relation_scales[index] * tile.load(get_relation(position), k);
        running_max.update(k, weight * message, IntVec{} + int32_t(position));
      });
    }
    if (item.chunk < 0) return running_max.store(tile, static_cast<T*>(args.out), args.argmax, offset);
    running_max.store(tile, edges.partials, args.partial_argmax, offset);
  });
}

// Merges each hub's rows of `partials` and `partial_argmax`, in order, into its rows of `out` and `argmax`.
template <class T>
static void merge_hub_maxima(const GatherMaxArgs& args, const Context& context) {
  const EdgeOrder& order = args.edges.order;
  const int64_t stride = args.edges.heads * args.edges.width;
  for_each_hub(args.edges, context, [&](int64_t first_chunk, int chunk_count) {
    for_each_tile(stride, [&](auto tile) {
      RunningMax<decltype(tile)> running_max(tile, kMinusInfinity, order.chunk_begin[first_chunk]);
      for (int64_t offset = first_chunk * stride; offset < (first_chunk + chunk_count) * stride; offset += stride)
        tile.for_each_vector([&](int k) {
          running_max.update(k, tile.load(args.edges.partials + offset, k), tile.load(args.partial_argmax + offset, k));
        });
      running_max.store(tile, static_cast<T*>(args.out), args.argmax, order.chunk_row[first_chunk] * stride);
    });
  });
}

void gather_max(const GatherMaxArgs& args, const Context& context) {
  dispatch_element_type(args.edges.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_compose(args.edges.compose, [&](auto compose) {
      for_each_item_and_head(args, context, gather_item_max<T, decltype(compose)::value>);
    });
    merge_hub_maxima<T>(args, context);
  });
}

}  // namespace kgfast::KGFAST_ISA
