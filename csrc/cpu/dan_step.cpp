#include "core/dan_step.h"

#include <stdlib.h>

#include <new>

#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace kgfast::KGFAST_ISA {
namespace {

constexpr float kNegativeSlope = 0.2f;
constexpr float kNormEpsilon = 1e-5f;
constexpr int kPrefetchDistance = 32;  // in slots

struct DynamicShape {
  explicit DynamicShape(const DanShape& shape)
      : width_(shape.width), heads_(shape.heads), head_width_(width_ / heads_) {}
  const int64_t width_;
  const int64_t heads_;
  const int64_t head_width_;
};

// A common shape, as compile-time constants.
template <int kWidth>
struct StaticShape {
  explicit StaticShape(const DanShape&) {}
  static constexpr int64_t width_ = kWidth;
  static constexpr int64_t heads_ = 4;
  static constexpr int64_t head_width_ = kWidth / heads_;
  static bool matches(const DanShape& shape) { return shape.width == width_ && shape.heads == heads_; }
};

// Processes one slice of the queries on one thread, and accumulates into that slice's row of `grad_weights`.
// `Shape` has the width and the number of heads. As constants, they let the compiler unroll the short loops over a row.
template <class Shape>
class SliceWorker : Shape {
  using Shape::head_width_, Shape::heads_, Shape::width_;

 public:
  SliceWorker(const DanStepArgs& args, int64_t slice)
      : Shape(args.shape),
        args_(args),
        layout_(args.layout),
        weights_(args.weights),
        grads_(args.grad_weights + slice * layout_.size),
        negative_rows_(args.slot_row + args.edges + 2 * args.queries) {
    assign_buffers();  // with a null `memory_`, this only computes `allocated_count_`
    memory_ = static_cast<float*>(aligned_alloc(kCacheLineBytes, allocated_count_ * sizeof(float)));
    assign_buffers();
  }
  SliceWorker(const SliceWorker&) = delete;
  ~SliceWorker() { free(memory_); }

  // Returns false if the scratch memory could not be allocated.
  bool process_queries(int64_t first, int64_t last) {
    if (!memory_) return false;
    transpose_weights(join_);
    transpose_weights(mixer_in_);
    transpose_weights(mixer_out_);
    transpose_weights(negatives_);
    // A hash table with chaining, from a row of `table` to its columns among the negatives.
    for (int64_t bucket = 0; bucket < get_bucket_count(); ++bucket) first_in_bucket_[bucket] = -1;
    for (int32_t column = 0; column < args_.shape.negatives; ++column) {
      int32_t& head = first_in_bucket_[get_bucket(negative_rows_[column])];
      next_in_bucket_[column] = head;
      head = column;
    }
    // In each block of queries, `row` is a query's index in the block.
    for (first_query_ = first; first_query_ < last; first_query_ += kQueriesPerBlock) {
      block_size_ = minimum<int64_t>(kQueriesPerBlock, last - first_query_);
      for (int64_t row = 0; row < block_size_; ++row) encode_neighbors(row);
      apply_linear(join_, hidden_);
      apply_linear(mixer_in_, hidden_);
      for (int64_t row = 0; row < block_size_; ++row)
        map_elements(activation_[row], 2 * width_, [](Vec x) { return x * compute_normal_cdf(x); }, mixer_in_.out[row]);
      apply_linear(mixer_out_, activation_);
      for (int64_t row = 0; row < block_size_; ++row) decode_query(row);
      apply_linear(negatives_, query_);
      for (int64_t row = 0; row < block_size_; ++row) compute_loss_and_grads(row);
      // From here on, a layer's `out` holds the gradient for its output.
      backpropagate_linear(negatives_, query_, grad_query_);
      for (int64_t row = 0; row < block_size_; ++row) backpropagate_decoder(row);
      backpropagate_linear(mixer_out_, activation_, grad_activation_);
      for (int64_t row = 0; row < block_size_; ++row) {
        const auto backpropagate_gelu = [](Vec grad, Vec x) {
          return grad * (compute_normal_cdf(x) + x * compute_normal_pdf(x));
        };
        map_elements(mixer_in_.out[row], 2 * width_, backpropagate_gelu, grad_activation_[row], mixer_in_.out[row]);
      }
      backpropagate_linear(mixer_in_, hidden_, grad_hidden_);
      backpropagate_linear(join_, hidden_, grad_hidden_);
      for (int64_t row = 0; row < block_size_; ++row) backpropagate_encoder(row);
    }
    return true;
  }

 private:
  struct Layer {
    LinearOffsets offsets;
    Matrix transposed;  // [inputs, outputs]
    Matrix out;         // [kQueriesPerBlock, outputs]
  };

  struct Norm {
    NormOffsets offsets;
    Matrix normalized;  // [kQueriesPerBlock, width + 1]; the last column is the inverse standard deviation
    Matrix out;         // [kQueriesPerBlock, width]
  };

  // Takes the next region of `memory_`. A stride of an odd number of cache lines spreads a column over all cache sets.
  Matrix allocate_matrix(int64_t rows, int64_t columns) {
    const int64_t stride = (divide_up(columns, 16) | 1) * 16;
    allocated_count_ += rows * stride;
    return {memory_ ? memory_ + allocated_count_ - rows * stride : nullptr, stride};
  }

  void assign_buffers() {
    const auto allocate_rows = [&](int64_t columns) { return allocate_matrix(kQueriesPerBlock, columns); };
    const auto allocate_layer = [&](LinearOffsets offsets) {
      return Layer{offsets, allocate_matrix(offsets.inputs, offsets.outputs), allocate_rows(offsets.outputs)};
    };
    const auto allocate_integers = [&](int64_t count) {
      return reinterpret_cast<int32_t*>(allocate_matrix(1, count).data);
    };
    const int64_t max_edges = args_.shape.max_edges;
    allocated_count_ = 0;
    join_ = allocate_layer(layout_.join);
    mixer_in_ = allocate_layer(layout_.mixer_in);
    mixer_out_ = allocate_layer(layout_.mixer_out);
    negatives_ = allocate_layer(layout_.negatives);
    mean_ = {layout_.mean_norm, allocate_rows(width_ + 1), allocate_rows(width_)};
    attended_ = {layout_.attention_norm, allocate_rows(width_ + 1), allocate_rows(width_)};
    hidden_ = allocate_rows(3 * width_);
    activation_ = allocate_rows(2 * width_);
    query_ = allocate_rows(width_);
    grad_hidden_ = allocate_rows(3 * width_);
    grad_activation_ = allocate_rows(2 * width_);
    grad_query_ = allocate_rows(width_);
    attention_ = allocate_rows(heads_ * max_edges);
    slopes_ = allocate_rows(heads_ * max_edges);
    local_values_ = allocate_matrix(1, max_edges + 2).data;
    first_occurrence_ = allocate_integers(max_edges + 2);
    first_in_bucket_ = allocate_integers(get_bucket_count());
    next_in_bucket_ = allocate_integers(args_.shape.negatives);
  }

  // A power of two, more than 8 times the number of negatives.
  int64_t get_bucket_count() const { return int64_t{8} << (64 - __builtin_clzll(args_.shape.negatives)); }
  int64_t get_bucket(int64_t row) const { return row & (get_bucket_count() - 1); }
  const float* get_key(int64_t slot) const { return args_.table + args_.slot_row[slot] * width_; }
  float* get_key_grad(int64_t slot) const { return args_.grad_table + slot * width_; }

  void transpose_weights(const Layer& layer) {
    for (int64_t output = 0; output < layer.offsets.outputs; ++output)
      for (int64_t input = 0; input < layer.offsets.inputs; ++input)
        layer.transposed[input][output] = weights_[layer.offsets.weight + output * layer.offsets.inputs + input];
  }

  void apply_linear(const Layer& layer, Matrix input) {
    const auto [inputs, outputs, weight, bias] = layer.offsets;
    for (int64_t row = 0; row < block_size_; ++row) set_product(layer.out[row], outputs, 1, weights_ + bias);
    add_matrix_product(layer.out, block_size_, outputs, {input.data, input.stride, 1}, layer.transposed.data,
                       layer.transposed.stride, inputs);
  }

  // With the output's gradient in `layer.out`, accumulates the gradients of the bias, the input and the weight.
  void backpropagate_linear(const Layer& layer, Matrix input, Matrix grad_input) {
    const auto [inputs, outputs, weight, bias] = layer.offsets;
    const Matrix grad = layer.out;
    for (int64_t row = 0; row < block_size_; ++row) add_product(grads_ + bias, outputs, 1, grad[row]);
    add_matrix_product(grad_input, block_size_, inputs, {grad.data, grad.stride, 1}, weights_ + weight, inputs,
                       outputs);
    add_matrix_product({grads_ + weight, inputs}, outputs, inputs, {grad.data, 1, grad.stride}, input.data,
                       input.stride, block_size_);
  }

  // Reads its input from `norm.normalized[row]`.
  void apply_layer_norm(const Norm& norm, int64_t row) {
    float* normalized = norm.normalized[row];
    const float mean = sum_products(width_, normalized) / width_;
    map_elements(normalized, width_, [=](Vec x) { return x - mean; }, normalized);
    normalized[width_] = 1 / __builtin_sqrtf(sum_products(width_, normalized, normalized) / width_ + kNormEpsilon);
    set_product(normalized, width_, normalized[width_], normalized);
    const auto apply_affine = [](Vec x, Vec scale, Vec shift) { return x * scale + shift; };
    map_elements(norm.out[row], width_, apply_affine, normalized, weights_ + norm.offsets.weight,
                 weights_ + norm.offsets.bias);
  }

  // Replaces `grad`, the output's gradient, by the input's gradient, and accumulates those of the scale and the shift.
  void backpropagate_layer_norm(const Norm& norm, int64_t row, float* grad) {
    const float* normalized = norm.normalized[row];
    add_product(grads_ + norm.offsets.weight, width_, 1, grad, normalized);
    add_product(grads_ + norm.offsets.bias, width_, 1, grad);
    set_product(grad, width_, 1, grad, weights_ + norm.offsets.weight);
    const float mean = sum_products(width_, grad) / width_;
    const float projection = sum_products(width_, grad, normalized) / width_;
    map_elements(
        grad, width_, [=, factor = normalized[width_]](Vec g, Vec x) { return (g - mean - x * projection) * factor; },
        grad, normalized);
  }

  void apply_dropout(float* values, int64_t count, const int16_t* random_values, int64_t row) const {
    if (!random_values) return;
    const int16_t* row_random = random_values + (first_query_ + row) * count;
    const int32_t threshold = args_.threshold;
    const float scale = args_.dropout_scale;
    for (int64_t index = 0; index < count; ++index) values[index] *= row_random[index] < threshold ? 0.0f : scale;
  }

  // The matrix products evict a key from the cache between two uses. Callers spread their prefetches over time,
  // because the processor drops part of a burst.
  KGFAST_INLINE void prefetch_floats(const float* values, int64_t count) {
    for (int64_t index = 0; index < count; index += 16) __builtin_prefetch(values + index);
  }

  int64_t get_prefetch_slot(int64_t slot) const {
    return minimum(slot + kPrefetchDistance, args_.edges + 2 * args_.queries - 1);
  }

  float compute_head_score(const LinearOffsets& layer, int64_t head, const float* input) const {
    return sum_products(width_, weights_ + layer.weight + head * width_, input) + weights_[layer.bias + head];
  }

  void backpropagate_head_score(const LinearOffsets& layer, int64_t head, float grad, const float* input,
                                float* grad_input) {
    add_product(grad_input, width_, grad, weights_ + layer.weight + head * width_);
    add_product(grads_ + layer.weight + head * width_, width_, grad, input);
    grads_[layer.bias + head] += grad;
  }

  // The offset in `weights_` or `grads_` of a relation's row of the parameter at `table_offset`.
  int64_t get_relation_offset(int64_t table_offset, int64_t relation) const { return table_offset + relation * width_; }
  int64_t get_factor_offset(int64_t table_offset, int64_t relation, int64_t head) const {
    return table_offset + (relation * heads_ + head) * kAffinityRank;
  }

  // Sets hidden_[row] to [dropout([d0, d1]), the embedding of the query's relation]. Saves the attention weights and
  // the LeakyReLU slopes, each [heads, degree], for the backward pass.
  void encode_neighbors(int64_t row) {
    const int64_t query_index = first_query_ + row;
    const int64_t begin = args_.ptr[query_index];
    const int64_t degree = args_.ptr[query_index + 1] - begin;
    const int64_t query_relation = args_.query_relation[query_index];
    const int64_t* relation = args_.relation + begin;
    float* mean = mean_.normalized[row];
    float* attended = attended_.normalized[row];
    set_product(mean, width_, 0);
    set_product(attended, width_, 0);
    // d0: the normalized mean of the neighbours, each scaled and shifted by its relation.
    for (int64_t edge = 0; edge < degree; ++edge) {
      const auto add_affine = [](Vec sum, Vec x, Vec scale, Vec shift) { return sum + (x * scale + shift); };
      map_elements(mean, width_, add_affine, mean, get_key(begin + edge),
                   weights_ + get_relation_offset(layout_.mean_scale, relation[edge]),
                   weights_ + get_relation_offset(layout_.mean_shift, relation[edge]));
    }
    if (degree) set_product(mean, width_, 1.0f / degree, mean);
    apply_layer_norm(mean_, row);
    // d1: attention over the neighbours, with d0 as its query.
    for (int64_t head = 0; head < heads_; ++head) {
      const float query_score = compute_head_score(layout_.query_score, head, mean_.out[row]);
      const int64_t head_offset = head * head_width_;
      // `slopes` first holds the raw scores, and `attention` the affinities of the relations.
      float* attention = attention_[row] + head * degree;
      float* slopes = slopes_[row] + head * degree;
      for (int64_t edge = 0; edge < degree; ++edge) {
        prefetch_floats(get_key(get_prefetch_slot(begin + edge)) + head_offset, head_width_);
        slopes[edge] = query_score + compute_head_score(layout_.key_score, head, get_key(begin + edge));
        attention[edge] =
            sum_products(kAffinityRank, weights_ + get_factor_offset(layout_.query_factor, query_relation, head),
                         weights_ + get_factor_offset(layout_.edge_factor, relation[edge], head));
      }
      map_elements(
          attention, degree, [](Vec bias, Vec x) { return bias + maximum(x, kNegativeSlope * x); }, attention, slopes);
      map_elements(slopes, degree, [](Vec x) { return x > 0.0f ? splat(1) : splat(kNegativeSlope); }, slopes);
      set_product(attention, degree, 1 / exponentiate_and_sum(attention, degree, find_max(attention, degree)),
                  attention);
      for (int64_t edge = 0; edge < degree; ++edge)
        add_product(attended + head_offset, head_width_, attention[edge], get_key(begin + edge) + head_offset,
                    weights_ + get_relation_offset(layout_.value_scale, relation[edge]) + head_offset);
    }
    apply_layer_norm(attended_, row);
    set_product(hidden_[row], width_, 1, mean_.out[row]);
    set_product(hidden_[row] + width_, width_, 1, attended_.out[row]);
    apply_dropout(hidden_[row], 2 * width_, args_.hidden_random, row);
    set_product(hidden_[row] + 2 * width_, width_, 1,
                weights_ + get_relation_offset(layout_.decoder_relations, query_relation));
  }

  // Backpropagates grad_hidden_[row], and the gate's part of grad_query_[row], to the keys and the encoder's weights.
  void backpropagate_encoder(int64_t row) {
    const int64_t query_index = first_query_ + row;
    const int64_t begin = args_.ptr[query_index];
    const int64_t degree = args_.ptr[query_index + 1] - begin;
    const int64_t query_relation = args_.query_relation[query_index];
    const int64_t* relation = args_.relation + begin;
    float* grad_mean = grad_hidden_[row];
    float* grad_attended = grad_mean + width_;
    add_product(grads_ + get_relation_offset(layout_.decoder_relations, query_relation), width_, 1,
                grad_mean + 2 * width_);
    apply_dropout(grad_mean, 2 * width_, args_.hidden_random, row);
    add_product(grad_attended, width_, 1, grad_query_[row],
                weights_ + get_relation_offset(layout_.gate, query_relation));
    backpropagate_layer_norm(attended_, row, grad_attended);
    for (int64_t head = 0; head < heads_; ++head) {
      const int64_t head_offset = head * head_width_;
      const int64_t query_factor_offset = get_factor_offset(layout_.query_factor, query_relation, head);
      const float* attention = attention_[row] + head * degree;
      const float* slopes = slopes_[row] + head * degree;
      const float* grad = grad_attended + head_offset;
      // The weighted sum. `local_values_` receives the gradient of each attention weight.
      for (int64_t edge = 0; edge < degree; ++edge) {
        const int64_t scale_offset = get_relation_offset(layout_.value_scale, relation[edge]) + head_offset;
        local_values_[edge] =
            sum_products(head_width_, grad, get_key(begin + edge) + head_offset, weights_ + scale_offset);
        add_product(get_key_grad(begin + edge) + head_offset, head_width_, attention[edge], grad,
                    weights_ + scale_offset);
        add_product(grads_ + scale_offset, head_width_, attention[edge], grad, get_key(begin + edge) + head_offset);
      }
      // The softmax, the affinities and the scores.
      const float weighted_grad_sum = sum_products(degree, attention, local_values_);
      float grad_query_score = 0;
      for (int64_t edge = 0; edge < degree; ++edge) {
        const float grad_logit = attention[edge] * (local_values_[edge] - weighted_grad_sum);
        const float grad_score = grad_logit * slopes[edge];
        prefetch_floats(get_key(get_prefetch_slot(begin + edge)) + head_offset, head_width_);
        prefetch_floats(get_key_grad(get_prefetch_slot(begin + edge)) + head_offset, head_width_);
        const int64_t edge_factor_offset = get_factor_offset(layout_.edge_factor, relation[edge], head);
        add_product(grads_ + query_factor_offset, kAffinityRank, grad_logit, weights_ + edge_factor_offset);
        add_product(grads_ + edge_factor_offset, kAffinityRank, grad_logit, weights_ + query_factor_offset);
        backpropagate_head_score(layout_.key_score, head, grad_score, get_key(begin + edge),
                                 get_key_grad(begin + edge));
        grad_query_score += grad_score;
      }
      backpropagate_head_score(layout_.query_score, head, grad_query_score, mean_.out[row], grad_mean);
    }
    // The mean.
    backpropagate_layer_norm(mean_, row, grad_mean);
    for (int64_t edge = 0; edge < degree; ++edge) {
      const int64_t scale_offset = get_relation_offset(layout_.mean_scale, relation[edge]);
      add_product(get_key_grad(begin + edge), width_, 1.0f / degree, grad_mean, weights_ + scale_offset);
      add_product(grads_ + scale_offset, width_, 1.0f / degree, grad_mean, get_key(begin + edge));
      add_product(grads_ + get_relation_offset(layout_.mean_shift, relation[edge]), width_, 1.0f / degree, grad_mean);
    }
  }

  // out += decoder(a, b). With a `sign` of -1, it is instead the gradient for one operand, from `a` and the other.
  void add_decoder_output(float* out, const float* a, const float* b, float sign) const {
    if (args_.decoder == Decoder::kMultiply) return add_product(out, width_, 1, a, b);
    if (args_.decoder == Decoder::kAdd) {
      if (sign > 0) add_product(out, width_, 1, b);
      return add_product(out, width_, 1, a);
    }
    // A complex product. The first half of a row is the real parts, and a `sign` of -1 conjugates `b`.
    const int64_t half = width_ / 2;
    add_product(out, half, 1, a, b);
    add_product(out, half, -sign, a + half, b + half);
    add_product(out + half, half, sign, a, b + half);
    add_product(out + half, half, 1, a + half, b);
  }

  // query = dropout(decoder(join output, relation) + shift + gate * d1 + mixer output)
  void decode_query(int64_t row) {
    const int64_t query_relation = args_.query_relation[first_query_ + row];
    const auto add_terms = [](Vec mixed, Vec shift, Vec gate, Vec attended) { return mixed + shift + gate * attended; };
    map_elements(query_[row], width_, add_terms, mixer_out_.out[row],
                 weights_ + get_relation_offset(layout_.shift, query_relation),
                 weights_ + get_relation_offset(layout_.gate, query_relation), attended_.out[row]);
    add_decoder_output(query_[row], join_.out[row], hidden_[row] + 2 * width_, 1);
    apply_dropout(query_[row], width_, args_.query_random, row);
  }

  void backpropagate_decoder(int64_t row) {
    const int64_t query_relation = args_.query_relation[first_query_ + row];
    float* grad = grad_query_[row];
    apply_dropout(grad, width_, args_.query_random, row);
    set_product(mixer_out_.out[row], width_, 1, grad);
    add_product(grads_ + get_relation_offset(layout_.shift, query_relation), width_, 1, grad);
    add_product(grads_ + get_relation_offset(layout_.gate, query_relation), width_, 1, grad, attended_.out[row]);
    set_product(grad_activation_[row], 2 * width_, 0);
    set_product(grad_hidden_[row], 3 * width_, 0);
    add_decoder_output(grad_hidden_[row] + 2 * width_, grad, join_.out[row], -1);
    set_product(join_.out[row], width_, 0);
    add_decoder_output(join_.out[row], grad, hidden_[row] + 2 * width_, -1);
  }

  // The loss of one query, and the gradients of its logits. One softmax covers the negatives and the local
  // candidates: the answer (index 0), the query's entity (1) and its neighbours (2 and above). An entity that is a
  // local candidate counts once, with the sum of its copy logits, and is masked among the negatives.
  void compute_loss_and_grads(int64_t row) {
    const int64_t query_index = first_query_ + row;
    const int64_t begin = args_.ptr[query_index];
    const int64_t count = args_.ptr[query_index + 1] - begin + 2;
    const int64_t entity_slot = args_.edges + query_index;
    const int64_t answer_slot = entity_slot + args_.queries;
    const int64_t negatives = args_.shape.negatives;
    const auto get_candidate_slot = [&](int64_t index) {
      return index == 0 ? answer_slot : index == 1 ? entity_slot : begin + index - 2;
    };
    const float* query = query_[row];
    float* negative_logits = negatives_.out[row];
    bool is_answer_local = false;
    // `local_values_` receives the logits. A repeated entity adds its copy logit to its first occurrence.
    for (int64_t index = 0; index < count; ++index) {
      const int64_t slot = get_candidate_slot(index);
      const int64_t entity = args_.slot_row[slot];
      prefetch_floats(get_key(get_prefetch_slot(slot)), width_);
      prefetch_floats(args_.bias + args_.slot_row[get_prefetch_slot(slot)], 1);
      int32_t first = 0;
      while (args_.slot_row[get_candidate_slot(first)] != entity) ++first;
      first_occurrence_[index] = first;
      local_values_[index] =
          first == index ? sum_products(width_, query, get_key(slot)) + args_.bias[entity] : kMinusInfinity;
      if (index) {
        local_values_[first] += args_.copy_logits[slot];
        is_answer_local |= first == 0;
      }
      for (int32_t column = first_in_bucket_[get_bucket(entity)]; column >= 0; column = next_in_bucket_[column])
        if (negative_rows_[column] == entity) negative_logits[column] = kMinusInfinity;
    }
    local_values_[0] -= is_answer_local ? 0 : args_.answer_correction[query_index];
    const float answer_logit = local_values_[0];
    const float max_logit =
        maximum(splat(find_max(local_values_, count)), splat(find_max(negative_logits, negatives)))[0];
    const float total = exponentiate_and_sum(local_values_, count, max_logit) +
                        exponentiate_and_sum(negative_logits, negatives, max_logit);
    args_.loss[query_index] = args_.loss_scale * (max_logit - answer_logit + __builtin_logf(total));

    // A logit's gradient is loss_scale * probability, minus loss_scale for the answer.
    set_product(local_values_, count, args_.loss_scale / total, local_values_);
    set_product(negative_logits, negatives, args_.loss_scale / total, negative_logits);
    local_values_[0] -= args_.loss_scale;
    set_product(grad_query_[row], width_, 0);
    for (int64_t index = 0; index < count; ++index) {
      const int64_t slot = get_candidate_slot(index);
      prefetch_floats(get_key_grad(get_prefetch_slot(slot)), width_);
      add_product(grad_query_[row], width_, local_values_[index], get_key(slot));
      set_product(get_key_grad(slot), width_, local_values_[index], query);
      args_.grad_bias[slot] = local_values_[index];
      if (index) args_.grad_copy_logits[slot] = local_values_[first_occurrence_[index]];
    }
  }

  const DanStepArgs args_;
  const DanLayout layout_;
  const float* const weights_;
  float* const grads_;
  const int64_t* const negative_rows_;
  float* memory_ = nullptr;
  int64_t allocated_count_;  // of floats in `memory_`
  int64_t first_query_;      // of the current block
  int64_t block_size_;       // the number of queries in the current block
  Layer join_;
  Layer mixer_in_;
  Layer mixer_out_;
  Layer negatives_;
  Norm mean_;
  Norm attended_;
  Matrix hidden_;
  Matrix activation_;
  Matrix query_;
  Matrix grad_hidden_;
  Matrix grad_activation_;
  Matrix grad_query_;
  Matrix attention_;
  Matrix slopes_;
  float* local_values_;  // [max_edges + 2]: scratch with one value for each local candidate or edge of one query
  int32_t* first_occurrence_;
  int32_t* first_in_bucket_;
  int32_t* next_in_bucket_;
};

}  // namespace

void compute_dan_step(const DanStepArgs& args, const Context& context) {
  bool has_memory = true;
  parallel_for_jobs(context, args.slices, args.slices, [&](int64_t slice, int64_t) {
    const int64_t first = args.queries * slice / args.slices;
    const int64_t last = args.queries * (slice + 1) / args.slices;
    const bool has_succeeded = StaticShape<64>::matches(args.shape)
                                   ? SliceWorker<StaticShape<64>>(args, slice).process_queries(first, last)
                               : StaticShape<128>::matches(args.shape)
                                   ? SliceWorker<StaticShape<128>>(args, slice).process_queries(first, last)
                                   : SliceWorker<DynamicShape>(args, slice).process_queries(first, last);
    if (!has_succeeded) __atomic_store_n(&has_memory, false, __ATOMIC_RELAXED);
  });
  if (!has_memory) throw std::bad_alloc();
}

}  // namespace kgfast::KGFAST_ISA
