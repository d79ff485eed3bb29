#include "core/rule_evidence.h"
#include "cuda/thread_group.cuh"

namespace kgfast::cuda {

// A worker is the first lane of a warp. Traversals in the same warp would diverge, and so be serialized anyway.
KGFAST_KERNEL(2)
void rule_evidence_kernel(RuleEvidenceArgs args, ThreadGroup warp) {
  if (warp.thread_rank() > 0 || warp.index() >= args.workers.count) return;
  for (int64_t query = warp.index(); query < args.queries.count; query += args.workers.count)
    compute_query_evidence(args, query, warp.index());
}

void compute_rule_evidence(const RuleEvidenceArgs& args, const Context& context) {
  launch_kernel(context, {args.workers.count * kWarpSize}, rule_evidence_kernel, args,
                ThreadGroup{ThreadGroup::kLog2WarpSize});
}

}  // namespace kgfast::cuda
