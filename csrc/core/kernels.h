// The kernels of a backend: a CPU instruction set, or CUDA.
#pragma once

#include "core/dan_step.h"
#include "core/edge_scores.h"
#include "core/follow_paths.h"
#include "core/gather.h"
#include "core/info_nce.h"
#include "core/neighbor_aggregate.h"
#include "core/neighbor_attention.h"
#include "core/rule_evidence.h"
#include "core/segment_softmax.h"
#include "core/sort_edges.h"
#include "core/sparse_products.h"
#include "core/tanh_scores.h"

// Calls X(function, its name in Python, its argument struct) for each kernel that every backend has.
#define KGFAST_FOR_EACH_KERNEL(X)                                                 \
  X(sort_edges, "sort_edges", SortEdgesArgs)                                      \
  X(compute_segment_softmax, "segment_softmax", SegmentSoftmaxArgs)               \
  X(compute_attention_weights, "attention_weights", AttentionWeightsArgs)         \
  X(compute_attention_score_grad, "attention_score_grad", AttentionScoreGradArgs) \
  X(permute_edge_weights, "aggregate_weights", PermuteEdgeWeightsArgs)            \
  X(gather, "gather", GatherArgs)                                                 \
  X(gather_max, "gather_max", GatherMaxArgs)                                      \
  X(compute_relation_grad, "relation_grad", RelationGradArgs)                     \
  X(compute_edge_scores, "edge_scores", EdgeScoresArgs)                           \
  X(gather_slopes, "gather_slopes", GatherSlopesArgs)                             \
  X(compute_info_nce_rows, "info_nce_rows", InfoNceRowsArgs)                      \
  X(compute_info_nce_tile, "info_nce_tile", InfoNceTileArgs)                      \
  X(compute_rule_evidence, "rule_evidence", RuleEvidenceArgs)                     \
  X(follow_paths, "follow_paths", FollowPathsArgs)

// The CPU-only kernels. They are null in the CUDA backend.
#define KGFAST_FOR_EACH_SIMD_KERNEL(X)                        \
  X(compute_dan_step, "dan_step", DanStepArgs)                \
  X(compute_sparse_logits, "sparse_logits", SparseLogitsArgs) \
  X(compute_sparse_grads, "sparse_grads", SparseGradsArgs)    \
  X(compute_tanh_scores, "tanh_scores", TanhScoresArgs)       \
  X(compute_tanh_grads, "tanh_grads", TanhGradsArgs)

#define KGFAST_DECLARE_KERNEL(name, python_name, Args) void name(const Args&, const Context&);
#define KGFAST_KERNEL_ADDRESS(name, python_name, Args) name,

namespace kgfast {

struct Backend {
  const char* name;
#define KGFAST_KERNEL_MEMBER(name, python_name, Args) void (*name)(const Args&, const Context&) = nullptr;
  KGFAST_FOR_EACH_KERNEL(KGFAST_KERNEL_MEMBER)
  KGFAST_FOR_EACH_SIMD_KERNEL(KGFAST_KERNEL_MEMBER)
#undef KGFAST_KERNEL_MEMBER
};

}  // namespace kgfast
