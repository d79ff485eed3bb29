#include "core/segment_softmax.h"
#include "cuda/segments.cuh"

namespace kgfast::cuda {

template <class T>
KGFAST_KERNEL(4)
void segment_softmax_kernel(SegmentSoftmaxArgs args, SegmentPlan plan) {
  for_each_slice(plan, args.ptr, [&](ThreadSlice& slice) {
    const auto get_offset = [&](int64_t position) { return position * args.heads + slice.head; };
    const auto load_input = [&](int64_t position) {
      return load_as_float(static_cast<const T*>(args.input) + get_offset(position));
    };
    const auto load_grad = [&](int64_t position) {
      return load_as_float(static_cast<const T*>(args.grad) + get_offset(position));
    };
    const auto store_output = [&](int64_t position, float x) {
      store_element(static_cast<T*>(args.out) + get_offset(position), x);
    };
    if (!args.grad) return compute_softmax(slice, load_input, load_input, store_output);
    const float weighted_grad_sum =
        slice.reduce_sum([&](int64_t position) { return load_input(position) * load_grad(position); });
    slice.for_each_position([&](int64_t position) {
      store_output(position, load_input(position) * (load_grad(position) - weighted_grad_sum));
    });
  });
}

void compute_segment_softmax(const SegmentSoftmaxArgs& args, const Context& context) {
  const SegmentPlan plan(context, args.segments, args.edges, args.heads, args.partials);
  dispatch_element_type(args.dtype, [&](auto element) {
    const auto kernel = segment_softmax_kernel<decltype(element)>;
    if (args.grad) return launch_stages<1>(context, kernel, args, plan);
    launch_stages<kSoftmaxReductions>(context, kernel, args, plan);
  });
}

}  // namespace kgfast::cuda
