#include "core/rule_evidence.h"

#include "cpu/parallel.h"

namespace kgfast::KGFAST_ISA {

void compute_rule_evidence(const RuleEvidenceArgs& args, const Context& context) {
  parallel_for_jobs(context, args.queries.count, args.workers.count,
                    [&](int64_t query, int64_t worker) { compute_query_evidence(args, query, worker); });
}

}  // namespace kgfast::KGFAST_ISA
