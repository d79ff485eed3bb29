#include "core/segment_softmax.h"

#include "cpu/softmax.h"

namespace kgfast::KGFAST_ISA {

template <class T>
static void run_forward_pass(const SegmentSoftmaxArgs& args, int64_t first, int64_t last) {
  for_each_block(args.ptr, first, last, args.heads, [&](int64_t block_first, int64_t block_last) {
    const int64_t start = args.ptr[block_first] * args.heads;
    compute_block_softmax(static_cast<const T*>(args.input) + start, static_cast<T*>(args.out) + start, args.ptr,
                          block_first, block_last, args.heads);
  });
}

template <class T>
static void run_backward_pass(const SegmentSoftmaxArgs& args, int64_t first, int64_t last) {
  const int64_t start = args.ptr[first] * args.heads;
  const T* softmax = static_cast<const T*>(args.input) + start;
  const T* grad = static_cast<const T*>(args.grad) + start;
  T* out = static_cast<T*>(args.out) + start;
  for_each_segment(args.ptr, first, last, args.heads, [&](const auto vectors) KGFAST_ALWAYS_INLINE {
    const Vec weighted_grad_sum = vectors.sum_over_segment(
        [&](auto access) KGFAST_ALWAYS_INLINE { return access.load(softmax) * access.load(grad); });
    vectors.for_each_vector([&](auto access) KGFAST_ALWAYS_INLINE {
      access.store(out, access.load(softmax) * (access.load(grad) - weighted_grad_sum));
    });
  });
}

void compute_segment_softmax(const SegmentSoftmaxArgs& args, const Context& context) {
  dispatch_element_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for_rows(context, args.ptr, args.segments, 4 * args.heads, [&](int64_t first, int64_t last) {
      args.grad ? run_backward_pass<T>(args, first, last) : run_forward_pass<T>(args, first, last);
    });
  });
}

}  // namespace kgfast::KGFAST_ISA
