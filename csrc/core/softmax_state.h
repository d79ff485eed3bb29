// The running state of a softmax: the largest logit so far, and the sum of exp(logit - get_softmax_shift(max)).
#pragma once

#include <math.h>

#include "core/types.h"

namespace kgfast {

constexpr float kMinusInfinity = -INFINITY;

struct SoftmaxState {
  float max;
  float sum;
};

// The value to subtract from the logits. If all are -inf, subtracting their maximum would give NaN instead of zeros.
KGFAST_HOST_DEVICE float get_softmax_shift(float max) { return max == kMinusInfinity ? 0.0f : max; }

KGFAST_HOST_DEVICE float invert_or_zero(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }

// Sets `state.max` to max(state.max, logit) and rescales `state.sum`. Returns the factor, for the caller's own sums.
// A NaN logit does not change the maximum. It propagates to the result through the sum.
KGFAST_HOST_DEVICE float update_running_max(SoftmaxState& state, float logit) {
  if (!(logit > state.max)) return 1.0f;
  const float factor = expf(state.max - logit);
  state = {logit, state.sum * factor};
  return factor;
}

}  // namespace kgfast
