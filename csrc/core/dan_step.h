// The default predictor's loss on a mini-batch and all its gradients, in one pass, on a CPU.
// kgfast/prediction/models/dan_network.py has the equations, and the torch code that this must agree with.
#pragma once

#include "core/types.h"

namespace kgfast {

constexpr int kAffinityRank = 16;
constexpr int kQueriesPerBlock = 96;  // their activations stay in the cache from the forward pass to the backward one

// The order is that of DECODERS in kgfast/prediction/query_scoring.py.
enum class Decoder { kAdd, kMultiply, kComplex };

struct DanShape {
  int64_t width;
  int64_t heads;
  int64_t relations;
  int64_t negatives;
  int64_t max_edges;  // of one query
};

// The offsets of a linear layer's `[outputs, inputs]` matrix and its bias.
struct LinearOffsets {
  int64_t inputs;
  int64_t outputs;
  int64_t weight;
  int64_t bias;
};

// The offsets of a layer norm's scale and shift.
struct NormOffsets {
  int64_t weight;
  int64_t bias;
};

// The offset of each parameter of QueryDAN in one flat array of `size` floats. python/arguments.h looks them up by
// name. `negatives` is the negatives' keys and corrected biases, as one more linear layer.
struct DanLayout {
  int64_t decoder_relations;
  int64_t shift;
  int64_t gate;
  int64_t mean_scale;
  int64_t mean_shift;
  int64_t value_scale;
  int64_t query_factor;
  int64_t edge_factor;
  LinearOffsets query_score;
  LinearOffsets key_score;
  NormOffsets mean_norm;
  NormOffsets attention_norm;
  LinearOffsets join;
  LinearOffsets mixer_in;
  LinearOffsets mixer_out;
  LinearOffsets negatives;
  int64_t size;
};

// A slot is one use of a row of `table`. The slots are, in order: each edge's neighbour, each query's entity, each
// query's answer, and the negatives.
struct DanStepArgs {
  DanShape shape;
  DanLayout layout;
  int64_t queries;
  int64_t edges;
  int64_t slices;  // ranges of queries, each processed by one thread
  Decoder decoder;
  float loss_scale;                // multiplies each query's loss
  const float* table;              // [rows, width]
  const float* bias;               // [rows]
  const float* weights;            // [layout.size]
  const int32_t* ptr;              // [queries + 1] into the edges
  const int64_t* query_relation;   // [queries]
  const int64_t* relation;         // [edges]
  const int64_t* slot_row;         // [edges + 2 * queries + negatives]
  const float* copy_logits;        // [edges + queries]: added to the logits of the first slots
  const float* answer_correction;  // [queries]: subtracted from the answer's logit, unless it is a local candidate
  const int16_t* hidden_random;    // [queries, 2 * width]; null for no dropout
  const int16_t* query_random;     // [queries, width]; null for no dropout
  int32_t threshold;               // an element is dropped if its random value is below this
  float dropout_scale;
  float* loss;              // [queries]
  float* grad_table;        // [edges + 2 * queries, width]: one row for each slot before the negatives
  float* grad_bias;         // [edges + 2 * queries]
  float* grad_copy_logits;  // [edges + queries]
  float*
      grad_weights;  // [slices, layout.size]. The kernel accumulates into it, and the sum of its rows is the gradient.
};

}  // namespace kgfast
