// A thread group sums one head of one work item. A second kernel sums each hub's chunks.
#include "core/gather.h"
#include "cuda/work_item.cuh"

namespace kgfast::cuda {

// table[neighbor, head]. With kArgmaxMasked, it is zero in the columns whose argmax is not the edge at `position` in
// the order by target.
template <class T, bool kArgmaxMasked>
KGFAST_DEVICE auto get_neighbor_row(const WorkItemView& work, const void* table, const int32_t* argmax, int neighbor,
                                    int position, bool exists) {
  const ArgmaxMaskedRow<T> masked = {work.get_row<T>(table, neighbor, exists),
                                     kArgmaxMasked ? work.get_row<int32_t>(argmax, neighbor, exists) : Row<int32_t>{},
                                     position};
  if constexpr (kArgmaxMasked) {
    return masked;
  } else {
    return masked.row;
  }
}

// The number of edges that a thread loads in one batch, if each edge needs kRows rows.
template <class TileType, int kRows>
constexpr int kEdgesInFlight = TileType::kRowsInFlight > kRows ? TileType::kRowsInFlight / kRows : 1;

// With kWeightGrad, it also computes each weight's gradient, table[neighbor] . compose(row_values[row], relation),
// while the neighbour's row is in registers.
template <class T, Compose kCompose, bool kWeightGrad, bool kArgmaxMasked, class TileType>
KGFAST_KERNEL(2)
void gather_kernel(GatherArgs args, TileType first_tile) {
  constexpr bool kComposed = kCompose != Compose::kNone;
  constexpr int kBatchSize = kEdgesInFlight<TileType, 1 + kComposed + kArgmaxMasked>;
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const WorkItemView work(edges, first_tile.group);
  const bool backward = kWeightGrad || args.backward;
  const auto get_table_row = [&](int neighbor, int position, bool exists) {
    return get_neighbor_row<T, kArgmaxMasked>(work, args.table, args.argmax, neighbor, position, exists);
  };
  const Projections<TileType> projections(first_tile, work, 0);
  if constexpr (kCompose == Compose::kHouseholder)
    projections.precompute(
        [&](int index) {
          return get_table_row(work.load_edge_field(order.neighbor, index), work.load_edge_field(order.edge, index),
                               true);
        },
        [&](int index) { return work.get_row<float>(edges.relation, work.load_edge_field(order.extra, index), true); });

  for (TileType tile = first_tile; tile.exists(); tile = tile.next()) {
    const Fragment row_values = kWeightGrad ? tile.load(work.get_item_row<T>(args.row_values)) : Fragment{};
    Fragment sums = {};
    for (int first = 0; any_in_warp(work.has_edge(first)); first += kBatchSize) {
      // Load the indices of a batch of edges, and then their rows. Each step issues all its loads before any is used.
      int neighbors[kBatchSize];
      int types[kBatchSize];
      int positions[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        neighbors[k] = work.load_edge_field(order.neighbor, first + k);
        types[k] = kComposed ? work.load_edge_field(order.extra, first + k) : 0;
        positions[k] = backward ? work.load_edge_field(order.edge, first + k) : work.get_position(first + k);
      });
      const auto get_weight_offset = [&](int k) { return int64_t{positions[k]} * int(edges.heads) + work.head; };
      decltype(tile.load_raw(get_table_row(0, 0, false))) rows[kBatchSize];
      Fragment relations[kBatchSize];
      float weights[kBatchSize];
      float relation_dots[kBatchSize] = {};
      float weight_grads[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        const bool exists = work.has_edge(first + k);
        rows[k] = tile.load_raw(get_table_row(neighbors[k], positions[k], exists));
        if constexpr (kComposed) relations[k] = tile.load(work.get_row<float>(edges.relation, types[k], exists));
        weights[k] = exists ? edges.weights[get_weight_offset(k)] : 0.0f;
      });

      // Compose each row with its relation, and accumulate.
      if constexpr (kCompose == Compose::kHouseholder)
        projections.get_dots(relation_dots, first, [&](int k) { return rows[k].to_fragment().dot(relations[k]); });
      unroll_loop<kBatchSize>([&](int k) {
        Fragment message = rows[k].to_fragment();
        Fragment dot_operand = row_values;
        if (kCompose == Compose::kAdd && backward) dot_operand.add(1.0f, relations[k]);
        if (kCompose == Compose::kAdd && !backward) message.add(1.0f, relations[k]);
        if (kCompose == Compose::kMultiply) message.multiply(relations[k]);
        if (kCompose == Compose::kHouseholder) message.add(-edges.householder_scale * relation_dots[k], relations[k]);
        sums.add(weights[k], message);
        weight_grads[k] = message.dot(dot_operand);
      });
      // Reduce the weights' gradients over the group, and add those of earlier tiles.
      if constexpr (kWeightGrad) {
        tile.group.reduce_lanes(weight_grads, Sum{});
        const auto should_store = [&](int k) { return tile.group.thread_rank() == 0 && work.has_edge(first + k); };
        unroll_loop<kBatchSize>([&](int k) {
          weight_grads[k] += should_store(k) && tile.start > 0 ? args.grad_weights[get_weight_offset(k)] : 0.0f;
        });
        unroll_loop<kBatchSize>([&](int k) {
          if (should_store(k)) args.grad_weights[get_weight_offset(k)] = weight_grads[k];
        });
      }
    }
    work.store_result(tile, static_cast<T*>(args.out), edges.partials, sums);
  }
}

// A work item's row is a relation. Its gradient is the sum over its edges of weight times: grad for kAdd, grad * value
// for kMultiply, and -householder_scale * ((value . relation) grad + (grad . relation) value) for kHouseholder.
template <class T, Compose kCompose, bool kArgmaxMasked, class TileType>
KGFAST_KERNEL(2)
void relation_grad_kernel(RelationGradArgs args, TileType first_tile) {
  constexpr bool kNeedsValue = kCompose != Compose::kAdd;
  constexpr int kBatchSize = kEdgesInFlight<TileType, 1 + kNeedsValue + kArgmaxMasked>;
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const WorkItemView work(edges, first_tile.group);
  const auto get_relation_row = [&](int = 0) { return work.get_item_row<float>(edges.relation); };
  const auto get_grad_row = [&](int target, int position, bool exists) {
    return get_neighbor_row<T, kArgmaxMasked>(work, args.grad, args.argmax, target, position, exists);
  };
  const Projections<TileType> grad_projections(first_tile, work, 0);
  const Projections<TileType> value_projections(first_tile, work, 1);
  if constexpr (kCompose == Compose::kHouseholder) {
    grad_projections.precompute(
        [&](int index) {
          return get_grad_row(work.load_edge_field(order.neighbor, index), work.load_edge_field(order.edge, index),
                              true);
        },
        get_relation_row);
    value_projections.precompute(
        [&](int index) { return work.get_row<T>(args.value, work.load_edge_field(order.extra, index), true); },
        get_relation_row);
  }

  for (TileType tile = first_tile; tile.exists(); tile = tile.next()) {
    const Fragment relation = kCompose == Compose::kHouseholder ? tile.load(get_relation_row()) : Fragment{};
    Fragment sums = {};
    for (int first = 0; any_in_warp(work.has_edge(first)); first += kBatchSize) {
      int targets[kBatchSize];
      int sources[kBatchSize];
      int positions[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        targets[k] = work.load_edge_field(order.neighbor, first + k);
        sources[k] = work.load_edge_field(order.extra, first + k);
        positions[k] = work.load_edge_field(order.edge, first + k);
      });
      decltype(tile.load_raw(get_grad_row(0, 0, false))) grads[kBatchSize];
      decltype(tile.load_raw(Row<T>{})) values[kBatchSize];
      float weights[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        const bool exists = work.has_edge(first + k);
        grads[k] = tile.load_raw(get_grad_row(targets[k], positions[k], exists));
        values[k] = tile.load_raw(work.get_row<T>(args.value, sources[k], exists && kNeedsValue));
        weights[k] = exists ? edges.weights[int64_t{positions[k]} * int(edges.heads) + work.head] : 0.0f;
      });

      if constexpr (kCompose == Compose::kHouseholder) {
        float grad_dots[kBatchSize];
        float value_dots[kBatchSize];
        grad_projections.get_dots(grad_dots, first, [&](int k) { return grads[k].to_fragment().dot(relation); });
        value_projections.get_dots(value_dots, first, [&](int k) { return values[k].to_fragment().dot(relation); });
        unroll_loop<kBatchSize>([&](int k) {
          sums.add(-edges.householder_scale * weights[k] * value_dots[k], grads[k].to_fragment());
          sums.add(-edges.householder_scale * weights[k] * grad_dots[k], values[k].to_fragment());
        });
      } else {
        unroll_loop<kBatchSize>([&](int k) {
          Fragment term = grads[k].to_fragment();
          if (kCompose == Compose::kMultiply) term.multiply(values[k].to_fragment());
          sums.add(weights[k], term);
        });
      }
    }
    work.store_result(tile, args.out, edges.partials, sums);
  }
}

void gather(const GatherArgs& args, const Context& context) {
  dispatch_tile(args.edges.dtype, args.edges.width, [&](auto element, auto tile) {
    using T = decltype(element);
    using TileType = decltype(tile);
    dispatch_compose(args.edges.compose, [&](auto compose) {
      constexpr Compose kCompose = decltype(compose)::value;
      // Projections requires a group that covers the row or is a warp, so that group cannot be resized.
      if (kCompose != Compose::kHouseholder) tile.group = tile.group.scale_size(context.group_size_shift);
      auto kernel = gather_kernel<T, kCompose, false, false, TileType>;
      if (args.grad_weights) kernel = gather_kernel<T, kCompose, true, false, TileType>;
      if (args.grad_weights && args.argmax) kernel = gather_kernel<T, kCompose, true, true, TileType>;
      launch_kernel(context, get_work_item_grid(args.edges, tile, 1), kernel, args, tile);
    });
    if (args.out) merge_hubs(args.edges, static_cast<T*>(args.out), context);
  });
}

void compute_relation_grad(const RelationGradArgs& args, const Context& context) {
  dispatch_tile(args.edges.dtype, args.edges.width, [&](auto element, auto tile) {
    using T = decltype(element);
    using TileType = decltype(tile);
    dispatch_compose(args.edges.compose, [&](auto compose) {
      constexpr Compose kCompose = decltype(compose)::value;
      if constexpr (kCompose != Compose::kNone) {
        auto kernel = relation_grad_kernel<T, kCompose, false, TileType>;
        if (args.argmax) kernel = relation_grad_kernel<T, kCompose, true, TileType>;
        launch_kernel(context, get_work_item_grid(args.edges, tile, 2), kernel, args, tile);
      }
    });
  });
  merge_hubs(args.edges, args.out, context);
}

}  // namespace kgfast::cuda
