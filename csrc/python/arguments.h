// One `read_arguments` overload for each native function. It fills the argument struct, and states each array's length.
#pragma once

#include "core/kernels.h"
#include "cpu/host.h"
#include "host/batches.h"
#include "python/fields.h"

namespace kgfast::python {

inline void read_arguments(const Fields& fields, EdgeOrder& order) {
  order.rows = fields.get_length("ptr") - 1;
  order.edges = fields.get_length("neighbor");
  order.chunks = fields.get_length("chunk_row");
  order.ptr = fields.get_array<int32_t>("ptr", order.rows + 1);
  order.neighbor = fields.get_array<int32_t>("neighbor", order.edges);
  order.extra = fields.get_length("extra") ? fields.get_array<int32_t>("extra", order.edges) : nullptr;
  order.edge = fields.get_array<int32_t>("edge", order.edges);
  order.chunk_row = fields.get_array<int32_t>("chunk_row", order.chunks);
  order.chunk_begin = fields.get_array<int32_t>("chunk_begin", order.chunks);
}

inline void read_arguments(const Fields& fields, SortEdgesArgs& args) {
  args.rows = fields.get_length("ptr") - 1;
  args.edges = fields.get_length("input_row");
  args.chunks = get_max_chunk_count(args.edges);
  if (args.rows < 0) Fields::throw_value_error("ptr", "is empty");
  if (args.rows == 0 && args.edges > 0) host::throw_index_error("input_row", args.rows);
  args.input_row = fields.get_indices("input_row", args.edges);
  args.input_neighbor = fields.get_indices("input_neighbor", args.edges);
  if (fields.has_field("input_extra")) {
    args.input_extra = fields.get_indices("input_extra", args.edges);
    args.extra = fields.get_array<int32_t>("extra", args.edges);
  }
  args.sorted_row = fields.get_array<int32_t>("sorted_row", args.edges);
  args.ptr = fields.get_array<int32_t>("ptr", args.rows + 1);
  args.neighbor = fields.get_array<int32_t>("neighbor", args.edges);
  args.edge = fields.get_array<int32_t>("edge", args.edges);
  args.chunk_row = fields.get_array<int32_t>("chunk_row", args.chunks);
  args.chunk_begin = fields.get_array<int32_t>("chunk_begin", args.chunks);
  args.scratch_count = fields.has_field("scratch") ? fields.get_length("scratch") : 0;
  args.scratch = fields.get_optional_array<int32_t>("scratch", args.scratch_count);
}

inline void read_arguments(const Fields& fields, SegmentSoftmaxArgs& args) {
  args.dtype = fields.get_float_dtype("input");
  args.segments = fields.get_length("ptr") - 1;
  args.edges = fields.get_value("edges");
  args.heads = fields.get_value("heads");
  const int64_t elements = args.edges * args.heads;
  args.ptr = fields.get_array<int64_t>("ptr", args.segments + 1);
  args.input = fields.get_array("input", args.dtype, elements);
  args.grad = fields.has_field("grad") ? fields.get_array("grad", args.dtype, elements) : nullptr;
  args.out = fields.get_array("out", args.dtype, elements);
  args.partials = fields.get_optional_array<float>("partials", get_hub_partial_count(args.edges, args.heads));
}

inline void read_arguments(const Fields& fields, AttentionScores& scores) {
  read_arguments(fields.get_nested("by_target"), scores.by_target);
  scores.heads = fields.get_value("heads");
  scores.query = fields.get_array<float>("query_score", scores.by_target.rows * scores.heads);
  scores.key = fields.get_array<float>("key_score", fields.get_value("sources") * scores.heads);
  scores.edge = fields.get_optional_array<float>("edge_score", scores.by_target.edges * scores.heads);
  scores.negative_slope = fields.get_value<float>("negative_slope");
  scores.partials =
      fields.get_optional_array<float>("partials", get_hub_partial_count(scores.by_target.edges, scores.heads));
}

inline void read_arguments(const Fields& fields, AttentionWeightsArgs& args) {
  read_arguments(fields, args.scores);
  const int64_t edge_value_count = args.scores.by_target.edges * args.scores.heads;
  const double rate = fields.get_value<double>("dropout");
  args.edge_bias = fields.get_optional_array<float>("edge_bias", edge_value_count);
  args.dropout.seed = fields.get_optional_array<int64_t>("seed", 1);
  args.dropout.threshold = static_cast<uint32_t>(rate * (1 << kRandomBits));
  args.dropout.scale = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0.0f;
  args.softmax = fields.get_array<float>("softmax", edge_value_count);
  args.weights = fields.get_array<float>("weights", edge_value_count);
}

inline void read_arguments(const Fields& fields, AttentionScoreGradArgs& args) {
  read_arguments(fields, args.scores);
  read_arguments(fields.get_nested("by_source"), args.by_source);
  const int64_t heads = args.scores.heads;
  const int64_t edge_value_count = args.scores.by_target.edges * heads;
  args.softmax = fields.get_array<float>("softmax", edge_value_count);
  args.weights = fields.get_array<float>("weights", edge_value_count);
  args.grad_weights = fields.get_array<float>("grad_weights", edge_value_count);
  args.grad_query = fields.get_array<float>("grad_query", args.scores.by_target.rows * heads);
  args.grad_key = fields.get_optional_array<float>("grad_key", args.by_source.rows * heads);
  args.grad_edge_score = fields.get_optional_array<float>("grad_edge_score", edge_value_count);
  args.grad_edge_bias = fields.get_optional_array<float>("grad_edge_bias", edge_value_count);
}

inline void read_arguments(const Fields& fields, PermuteEdgeWeightsArgs& args) {
  read_arguments(fields.get_nested("by_target"), args.by_target);
  args.heads = fields.get_value("heads");
  args.backward = fields.get_value<bool>("backward");
  args.mean = fields.get_value<bool>("mean");
  args.weights = fields.get_optional_array<float>("weights", args.by_target.edges * args.heads);
  args.out = fields.get_array<float>("out", args.by_target.edges * args.heads);
}

inline void read_arguments(const Fields& fields, WeightedEdges& edges, DType dtype) {
  read_arguments(fields.get_nested("order"), edges.order);
  edges.dtype = dtype;
  edges.heads = fields.get_value("heads");
  edges.width = fields.get_value("width");
  edges.compose = static_cast<Compose>(fields.get_value("compose"));
  edges.householder_scale = fields.get_value<float>("householder_scale");
  const int64_t stride = edges.heads * edges.width;
  edges.relation = edges.compose == Compose::kNone
                       ? nullptr
                       : fields.get_array<float>("relation", fields.get_value("relations") * stride);
  edges.weights = fields.get_array<float>("weights", edges.order.edges * edges.heads);
  edges.partials = fields.get_array<float>("partials", edges.order.chunks * stride);
}

inline void read_arguments(const Fields& fields, GatherArgs& args) {
  read_arguments(fields, args.edges, fields.get_float_dtype("table"));
  const WeightedEdges& edges = args.edges;
  const int64_t stride = edges.heads * edges.width;
  args.backward = fields.get_value<bool>("backward");
  args.table = fields.get_array("table", edges.dtype, fields.get_value("neighbors") * stride);
  args.out = fields.has_field("out") ? fields.get_array("out", edges.dtype, edges.order.rows * stride) : nullptr;
  args.argmax = fields.get_optional_array<int32_t>("argmax", fields.get_value("neighbors") * stride);
  args.grad_weights = fields.has_field("grad_weights") || args.argmax
                          ? fields.get_array<float>("grad_weights", edges.order.edges * edges.heads)
                          : nullptr;
  args.row_values =
      args.grad_weights ? fields.get_array("row_values", edges.dtype, edges.order.rows * stride) : nullptr;
}

inline void read_arguments(const Fields& fields, GatherMaxArgs& args) {
  read_arguments(fields, args.edges, fields.get_float_dtype("value"));
  const WeightedEdges& edges = args.edges;
  const int64_t stride = edges.heads * edges.width;
  args.value = fields.get_array("value", edges.dtype, fields.get_value("sources") * stride);
  args.out = fields.get_array("out", edges.dtype, edges.order.rows * stride);
  args.argmax = fields.get_array<int32_t>("argmax", edges.order.rows * stride);
  args.partial_argmax = fields.get_array<int32_t>("partial_argmax", edges.order.chunks * stride);
}

inline void read_arguments(const Fields& fields, RelationGradArgs& args) {
  read_arguments(fields, args.edges, fields.get_float_dtype("value"));
  const int64_t stride = args.edges.heads * args.edges.width;
  args.grad = fields.get_array("grad", args.edges.dtype, fields.get_value("targets") * stride);
  args.value = fields.get_array("value", args.edges.dtype, fields.get_value("sources") * stride);
  args.out = fields.get_array<float>("out", args.edges.order.rows * stride);
  args.argmax = fields.get_optional_array<int32_t>("argmax", fields.get_value("targets") * stride);
}

inline void read_arguments(const Fields& fields, EdgeEndpoints& endpoints) {
  read_arguments(fields, endpoints.edges, fields.get_float_dtype("table"));
  const int64_t stride = endpoints.edges.heads * endpoints.edges.width;
  endpoints.row_values = fields.get_array("row_values", endpoints.edges.dtype, endpoints.edges.order.rows * stride);
  endpoints.table = fields.get_array("table", endpoints.edges.dtype, fields.get_value("neighbors") * stride);
  endpoints.negative_slope = fields.get_value<float>("negative_slope");
}

inline void read_arguments(const Fields& fields, EdgeScoresArgs& args) {
  read_arguments(fields, args.endpoints);
  const WeightedEdges& edges = args.endpoints.edges;
  args.attention = fields.get_optional_array<float>("attention", edges.heads * edges.width);
  args.scores = fields.get_array<float>("scores", edges.order.edges * edges.heads);
}

inline void read_arguments(const Fields& fields, GatherSlopesArgs& args) {
  read_arguments(fields, args.endpoints);
  const WeightedEdges& edges = args.endpoints.edges;
  args.out = fields.get_array<float>("out", edges.order.rows * edges.heads * edges.width);
}

inline void read_arguments(const Fields& fields, ContrastRows& contrast) {
  contrast.rows = fields.get_length("positive");
  contrast.positive = fields.get_array<int64_t>("positive", contrast.rows);
  contrast.exclude = fields.get_array<int64_t>("exclude", contrast.rows);
  contrast.temperature = fields.get_array<float>("temperature", contrast.rows);
  if (fields.has_field("extra_keys")) {
    ExtraEntries& extra = contrast.extra;
    extra.count = fields.get_value("extras_per_row");
    extra.keys = fields.get_array<int64_t>("extra_keys", contrast.rows * extra.count);
    extra.logits = fields.get_array<float>("extra_logits", contrast.rows * extra.count);
    extra.grad = fields.get_array<float>("grad_extra", contrast.rows * extra.count);
  }
  contrast.decoupled = fields.get_value<bool>("decoupled");
  contrast.loss = fields.get_array<float>("loss", contrast.rows);
}

inline void read_arguments(const Fields& fields, InfoNceRowsArgs& args) {
  read_arguments(fields, args.contrast);
  const int64_t rows = args.contrast.rows;
  const int64_t keys = fields.get_value("key_count");
  args.dtype = fields.get_float_dtype("keys");
  args.width = fields.get_value("width");
  args.key_count = keys;
  args.negatives_per_row = fields.get_value("negatives_per_row");
  args.query = fields.get_array<float>("query", rows * args.width);
  args.keys = fields.get_array("keys", args.dtype, keys * args.width);
  args.bias = fields.get_optional_array<float>("bias", keys);
  args.negatives = fields.get_array<int64_t>("negatives", rows * args.negatives_per_row);
  args.grad_logits = fields.get_array<float>("grad_logits", rows * (args.negatives_per_row + 1));
  args.grad_query = fields.get_optional_array<float>("grad_query", rows * args.width);
}

inline void read_arguments(const Fields& fields, InfoNceTileArgs& args) {
  read_arguments(fields, args.contrast);
  const int64_t rows = args.contrast.rows;
  args.dtype = fields.get_float_dtype("tile");
  args.columns = divide_up(fields.get_length("column_key"), kTileAlignment) * kTileAlignment;
  args.column_key = fields.get_array<int32_t>("column_key", args.columns);
  args.column_bias = fields.get_array<float>("column_bias", args.columns);
  args.positive_logit = fields.get_array<float>("positive_logit", rows);
  args.tile = fields.get_array("tile", args.dtype, rows * args.columns);
  args.tile_scale = fields.get_array<float>("tile_scale", rows);
  args.grad_positive = fields.get_array<float>("grad_positive", rows);
  if (args.contrast.extra.count == 0) return;
  args.key_column = fields.get_array<int32_t>("key_column", fields.get_value("key_count"));
  args.scratch_rows = fields.get_value("scratch_rows");
  args.scratch = fields.get_array<float>("scratch", args.scratch_rows * args.columns);
}

inline void read_arguments(const Fields& fields, SparseOperands& operands) {
  operands.rows = fields.get_value("rows");
  operands.width = fields.get_value("width");
  operands.key_count = fields.get_length("keys") / operands.width;
  operands.columns = divide_up(operands.key_count, kTileAlignment) * kTileAlignment;
  operands.query = fields.get_array<float>("query", operands.rows * operands.width);
  operands.keys = fields.get_array<float>("keys", operands.key_count * operands.width);
}

inline void read_arguments(const Fields& fields, SparseLogitsArgs& args) {
  read_arguments(fields, args.operands);
  args.tile = fields.get_array<float>("tile", args.operands.rows * args.operands.columns);
}

inline void read_arguments(const Fields& fields, SparseGradsArgs& args) {
  read_arguments(fields, args.operands);
  const SparseOperands& operands = args.operands;
  args.tile = fields.get_array<float>("tile", operands.rows * operands.columns);
  args.scale = fields.get_array<float>("scale", operands.rows);
  args.grad_query = fields.get_optional_array<float>("grad_query", operands.rows * operands.width);
  args.grad_keys = fields.get_optional_array<float>("grad_keys", operands.key_count * operands.width);
}

inline void read_arguments(const Fields& fields, TanhTerms& terms) {
  read_arguments(fields.get_nested("by_target"), terms.by_target);
  terms.sources = fields.get_value("sources");
  terms.relations = fields.get_value("relations");
  terms.width = fields.get_length("attention");
  terms.query = fields.get_array<float>("query", terms.by_target.rows * terms.width);
  terms.key = fields.get_array<float>("key", terms.sources * terms.width);
  terms.attention = fields.get_array<float>("attention", terms.width);
  terms.relation = fields.get_optional_array<float>("relation", terms.relations * terms.width);
  terms.weight = terms.relation ? fields.get_array<float>("weight", terms.by_target.edges) : nullptr;
}

inline void read_arguments(const Fields& fields, TanhScoresArgs& args) {
  read_arguments(fields, args.terms);
  args.scores = fields.get_array<float>("scores", args.terms.by_target.edges);
}

inline void read_arguments(const Fields& fields, TanhGradsArgs& args) {
  read_arguments(fields, args.terms);
  const TanhTerms& terms = args.terms;
  args.grad = fields.get_array<float>("grad", terms.by_target.edges);
  args.grad_query = fields.get_array<float>("grad_query", terms.by_target.rows * terms.width);
  args.grad_key = fields.get_array<float>("grad_key", terms.sources * terms.width);
  args.grad_attention = fields.get_array<float>("grad_attention", terms.width);
  if (!terms.relation) return;
  args.grad_relation = fields.get_array<float>("grad_relation", terms.relations * terms.width);
  args.grad_weight =
      fields.get_array<float>("grad_weight", divide_up(terms.width, kChannelsPerBlock) * terms.by_target.edges);
}

// `regions` maps each parameter's name to its [begin, end) in a flat array of `size` floats.
inline DanLayout read_dan_layout(const Fields& regions, const DanShape& shape, int64_t size) {
  int64_t used_count = 0;
  const auto get_offset = [&](const std::string& name, int64_t expected_count) {
    const auto [begin, end] = regions.get_value<std::pair<int64_t, int64_t>>(name.c_str());
    if (begin < 0 || end > size || end - begin != expected_count)
      Fields::throw_value_error(name.c_str(), "has the wrong size");
    used_count += expected_count;
    return begin;
  };
  const auto get_linear = [&](const std::string& name, int64_t inputs, int64_t outputs) {
    return LinearOffsets{inputs, outputs, get_offset(name + ".weight", outputs * inputs),
                         get_offset(name + ".bias", outputs)};
  };
  const int64_t width = shape.width;
  const auto get_norm = [&](const std::string& name) {
    return NormOffsets{get_offset(name + ".weight", width), get_offset(name + ".bias", width)};
  };
  const int64_t table_count = shape.relations * width;
  const int64_t factor_count = shape.relations * shape.heads * kAffinityRank;

  DanLayout layout;
  layout.decoder_relations = get_offset("decoder_relations", table_count);
  layout.shift = get_offset("shift", table_count);
  layout.gate = get_offset("gate", table_count);
  layout.mean_scale = get_offset("attention.mean_scale", table_count);
  layout.mean_shift = get_offset("attention.mean_shift", table_count);
  layout.value_scale = get_offset("attention.value_scale", table_count);
  layout.query_factor = get_offset("attention.asks", factor_count);
  layout.edge_factor = get_offset("attention.offers", factor_count);
  layout.query_score = get_linear("attention.query_score", width, shape.heads);
  layout.key_score = get_linear("attention.key_score", width, shape.heads);
  layout.mean_norm = get_norm("attention.mean_norm");
  layout.attention_norm = get_norm("attention.attention_norm");
  layout.join = get_linear("join", 2 * width, width);
  layout.mixer_in = get_linear("mixer.0", 3 * width, 2 * width);
  layout.mixer_out = get_linear("mixer.2", 2 * width, width);
  layout.negatives = get_linear("negatives", width, shape.negatives);
  layout.size = size;
  if (used_count != size) Fields::throw_value_error("weights", "contains a parameter that dan_step does not implement");
  return layout;
}

inline void read_arguments(const Fields& fields, DanStepArgs& args) {
  const int64_t queries = fields.get_length("query_relation");
  const int64_t edges = fields.get_length("relation");
  args.queries = queries;
  args.edges = edges;
  const int64_t width = fields.get_value("width");
  const int64_t slots = edges + 2 * queries;
  args.shape = {width, fields.get_value("heads"), fields.get_value("relations"), fields.get_length("slot_row") - slots,
                fields.get_value("max_edges")};
  const int64_t weights = fields.get_length("weights");
  args.layout = read_dan_layout(fields.get_nested("weight_regions"), args.shape, weights);
  args.slices = fields.get_length("grad_weights") / weights;
  args.decoder = static_cast<Decoder>(fields.get_value("decoder"));
  args.loss_scale = fields.get_value<float>("loss_scale");
  args.table = fields.get_array<float>("table", fields.get_length("bias") * width);
  args.bias = fields.get_array<float>("bias", fields.get_length("bias"));
  args.weights = fields.get_array<float>("weights", weights);
  args.ptr = fields.get_array<int32_t>("ptr", queries + 1);
  args.query_relation = fields.get_array<int64_t>("query_relation", queries);
  args.relation = fields.get_array<int64_t>("relation", edges);
  args.slot_row = fields.get_array<int64_t>("slot_row", slots + args.shape.negatives);
  args.copy_logits = fields.get_array<float>("copy_logits", edges + queries);
  args.answer_correction = fields.get_array<float>("answer_correction", queries);
  // Each int64 holds four int16 values.
  const auto get_random_values = [&](const char* name, int64_t count) {
    return reinterpret_cast<const int16_t*>(fields.get_optional_array<int64_t>(name, divide_up(count, 4)));
  };
  args.hidden_random = get_random_values("hidden_random", 2 * queries * width);
  args.query_random = get_random_values("query_random", queries * width);
  args.threshold = fields.get_value<int32_t>("threshold");
  args.dropout_scale = fields.get_value<float>("dropout_scale");
  args.loss = fields.get_array<float>("loss", queries);
  args.grad_table = fields.get_array<float>("grad_embedding", slots * width);
  args.grad_bias = fields.get_array<float>("grad_bias", slots);
  args.grad_copy_logits = fields.get_array<float>("grad_copy_logits", edges + queries);
  args.grad_weights = fields.get_array<float>("grad_weights", args.slices * weights);
}

inline void read_arguments(const Fields& fields, RelationLists& lists) {
  lists.entities = fields.get_length("expandable_degree");
  lists.relations = fields.get_value("relations");
  lists.max_run_length = fields.get_value("max_run_length");
  lists.ptr = fields.get_array<int32_t>("ptr", lists.entities + 1);
  lists.relation = fields.get_array<int32_t>("relation", fields.get_length("relation"));
  lists.begin = fields.get_array<int32_t>("begin", fields.get_length("relation") + 1);
  lists.columns = fields.get_array<int32_t>("columns", fields.get_length("columns"));
  lists.expandable_degree = fields.get_array<int32_t>("expandable_degree", lists.entities);
}

inline void read_arguments(const Fields& fields, Queries& queries) {
  queries.count = fields.get_length("entity");
  queries.entity = fields.get_array<int64_t>("entity", queries.count);
  queries.relation = fields.get_array<int64_t>("relation", queries.count);
  queries.masked_triples =
      static_cast<const MaskedTriples*>(fields.get_array("masked_triples", DType::kInt64, 2 * queries.count));
}

inline void read_arguments(const Fields& fields, Workers& workers) {
  workers.count = fields.get_value("count");
  workers.table_size = fields.get_value("table_size");
  workers.table = fields.get_array<int32_t>("table", workers.count * workers.table_size);
}

// The members that RuleEvidenceArgs and FollowPathsArgs have in common.
template <class Args>
inline void read_traversal_arguments(const Fields& fields, Args& args) {
  read_arguments(fields.get_nested("lists"), args.lists);
  read_arguments(fields.get_nested("queries"), args.queries);
  read_arguments(fields.get_nested("workers"), args.workers);
  args.evidence_capacity = fields.get_value("evidence_capacity");
  args.evidence_count = fields.get_array<int32_t>("evidence_count", args.queries.count);
  args.evidence_entity = fields.get_array<int32_t>("evidence_entity", args.queries.count * args.evidence_capacity);
  args.evidence_values =
      fields.get_array<float>("evidence_values", args.queries.count * args.evidence_capacity * kEvidenceFeatureCount);
}

inline void read_arguments(const Fields& fields, RuleEvidenceArgs& args) {
  read_traversal_arguments(fields, args);
  args.rules = fields.get_length("key");
  args.key = fields.get_array<int64_t>("key", args.rules);
  args.confidence = fields.get_array<float>("confidence", args.rules);
  args.max_one_step_edges = fields.get_value("max_one_step_edges");
  args.max_first_step_edges = fields.get_value("max_first_step_edges");
  args.max_second_step_edges = fields.get_value("max_second_step_edges");
  args.max_siblings = fields.get_value("max_siblings");
  args.max_sibling_answers = fields.get_value("max_sibling_answers");
  args.votes = fields.get_array<int32_t>("votes", args.workers.count * args.evidence_capacity);
  args.voted_slots = fields.get_array<int32_t>("voted_slots", args.workers.count * args.evidence_capacity);
}

inline void read_arguments(const Fields& fields, PathWeights& weights) {
  const auto get_rows = [&](const char* name, int64_t count) {
    return fields.get_array<float>(name, count * kPathWidth);
  };
  const int64_t layers = fields.get_length("bias") / kPathWidth;
  weights.layers = layers;
  weights.input_projection = get_rows("start", kEntityFeatureCount + kEvidenceFeatureCount);
  weights.prior = get_rows("prior", 1);
  weights.gate = get_rows("gate", 1);
  weights.out = get_rows("out", 1);
  weights.hidden = get_rows("hidden", kPathWidth);
  weights.mix = get_rows("mix", layers * 2 * kPathWidth);
  weights.bias = get_rows("bias", layers);
  weights.length_normalization = get_rows("sharing", layers);
  weights.norm_scale = get_rows("norm_scale", layers);
  weights.norm_shift = get_rows("norm_shift", layers);
}

inline void read_arguments(const Fields& fields, FollowPathsArgs& args) {
  read_traversal_arguments(fields, args);
  read_arguments(fields.get_nested("weights"), args.weights);
  const int64_t queries = args.queries.count;
  const int64_t workers = args.workers.count;
  const int64_t layers = args.weights.layers;
  const int64_t query_relations = fields.get_length("biases") / (2 * kPathWidth);
  args.query_relation_index = fields.get_array<int64_t>("query_relation_index", queries);
  args.entity_features =
      fields.get_array<float>("entity_features", query_relations * args.lists.entities * kEntityFeatureCount);
  args.relation_vectors =
      fields.get_array<float>("relation_vectors", query_relations * args.lists.relations * layers * kPathWidth);
  args.biases = fields.get_array<float>("biases", query_relations * 2 * kPathWidth);
  args.max_edges = fields.get_value("max_edges");
  args.max_nodes = fields.get_value("max_nodes");
  args.list_stride = fields.get_value("list_stride");
  args.int_scratch = fields.get_array<int32_t>("int_scratch", workers * (kIntListCount * args.list_stride + 4));
  args.float_scratch = fields.get_array<float>("float_scratch", workers * kFloatListCount * args.max_nodes);
  args.row_scratch =
      fields.get_array<float>("row_scratch", workers * (args.max_nodes + 2 * args.max_edges) * kPathWidth);
  args.heap = fields.get_array<int64_t>("heap", workers * (args.max_edges + 1));
  args.steps = fields.get_array<int32_t>("steps", queries * layers * args.max_edges * 2);
  args.scores = fields.get_array<float>("scores", queries * args.lists.entities);
}

inline void read_arguments(const Fields& fields, host::SampleListsArgs& args) {
  args.lists = fields.get_length("ptr") - 1;
  args.selected_count = fields.get_length("list_ids");
  args.max_samples = fields.get_value("max_samples");
  args.ptr = fields.get_array<int32_t>("ptr", args.lists + 1);
  args.list_ids = fields.get_array<int64_t>("list_ids", args.selected_count);
  args.random_values = fields.get_array<int64_t>("random_values", args.selected_count);
  args.row = fields.get_array<int64_t>("row", args.selected_count * args.max_samples);
  args.item = fields.get_array<int64_t>("item", args.selected_count * args.max_samples);
}

inline void read_arguments(const Fields& fields, host::CompactIdsArgs& args) {
  args.count = fields.get_length("ids");
  args.ids = fields.get_array<int64_t>("ids", args.count);
  args.unique_ids = fields.get_array<int64_t>("unique_ids", args.count);
  args.inverse_index = fields.get_array<int64_t>("inverse_index", args.count);
}

inline void read_arguments(const Fields& fields, host::SortByKeyArgs& args) {
  args.count = fields.get_length("key");
  args.groups = fields.get_length("ptr") - 1;
  args.key = fields.get_array<int32_t>("key", args.count);
  args.ptr = fields.get_array<int32_t>("ptr", args.groups + 1);
  args.order = fields.get_array<int32_t>("order", args.count);
}

inline void read_arguments(const Fields& fields, host::ListEdgesArgs& args) {
  args.count = fields.get_length("order");
  args.entities = fields.get_length("ptr") - 1;
  args.relations = fields.get_value("relations");
  args.triples = fields.get_array<int64_t>("triples", 3 * args.count);
  args.order = fields.get_array<int32_t>("order", args.count);
  args.ptr = fields.get_array<int32_t>("ptr", args.entities + 1);
  args.columns = fields.get_array<int32_t>("columns", 6 * args.count);
}

inline void read_arguments(const Fields& fields, host::UpdateRowsArgs& args) {
  args.table_rows = fields.get_length("moments") / 2;
  args.width = fields.get_value("width");
  args.row_count = fields.get_length("rows");
  args.gradient_count = fields.get_length("order");
  args.rows = fields.get_array<int64_t>("rows", args.row_count);
  args.ptr = fields.get_array<int32_t>("ptr", args.row_count + 1);
  args.order = fields.get_array<int32_t>("order", args.gradient_count);
  args.gradient = fields.get_array<float>("gradient", args.gradient_count * args.width);
  args.table = fields.get_array<float>("table", args.table_rows * args.width);
  args.moments = fields.get_array<float>("moments", args.table_rows * 2);
  args.learning_rate = fields.get_value<float>("learning_rate");
  args.weight_decay_factor = fields.get_value<float>("weight_decay_factor");
  args.moment_decay = fields.get_value<float>("moment_decay");
  args.epsilon = fields.get_value<float>("epsilon");
}

inline void read_arguments(const Fields& fields, host::MaxConfidenceArgs& args) {
  args.count = fields.get_length("relation");
  args.rules = fields.get_length("key");
  args.relations = fields.get_value("relations");
  args.target = fields.get_array<int64_t>("target", args.count);
  args.relation = fields.get_array<int64_t>("relation", args.count);
  args.key = fields.get_array<int64_t>("key", args.rules);
  args.confidence = fields.get_array<float>("confidence", args.rules + 1);
  args.max_confidence = fields.get_array<float>("max_confidence", args.count);
}

}  // namespace kgfast::python
