// Features of a query's candidate entities, from mined rules. kgfast/ops/rule_evidence.py defines each feature.
#pragma once

#include "core/relation_lists.h"

namespace kgfast {

// A sibling of the query entity is another entity with the same (relation, neighbour) edge.
enum EvidenceFeature {
  kIsQueryEntity,
  kOneStepMax,
  kTwoStepMax,
  kTwoStepSum,
  kTwoStepSqrtSum,
  kSiblingMax,
  kSiblingMean,
  kSiblingSquareSum,
  kEvidenceFeatureCount
};

struct RuleEvidenceArgs {
  RelationLists lists;
  Queries queries;
  Workers workers;
  int64_t rules;
  // [rules], sorted. The key of `first, second => head` is (head * relations + first) * (relations + 1) + second.
  // In a one-step rule, `second` equals `relations`.
  const int64_t* key;
  const float* confidence;        // [rules]
  int64_t max_one_step_edges;     // of the query entity, for one-step rules
  int64_t max_first_step_edges;   // of the query entity, for two-step rules and siblings
  int64_t max_second_step_edges;  // of all its neighbours together
  int64_t max_siblings;           // over all first-step edges together
  int64_t max_sibling_answers;    // of one sibling
  int64_t evidence_capacity;      // the maximum number of candidates that those limits allow
  int32_t* votes;                 // scratch, [workers, evidence_capacity]
  int32_t* voted_slots;           // scratch, [workers, evidence_capacity]
  int32_t* evidence_count;        // [queries]: the number of candidates
  int32_t* evidence_entity;       // [queries, evidence_capacity]
  float* evidence_values;         // [queries, evidence_capacity, kEvidenceFeatureCount]
};

KGFAST_HOST_DEVICE void update_max(float& running_max, float x) { running_max = x > running_max ? x : running_max; }

// Writes row `query` of the three evidence arrays, with the scratch rows of `worker`. A candidate's index in that row
// is its slot, so candidates are in the order of their first visit.
KGFAST_HOST_DEVICE void compute_query_evidence(const RuleEvidenceArgs& args, int64_t query, int64_t worker) {
  const RelationLists lists = args.lists;
  const int64_t query_entity = args.queries.entity[query];
  const int64_t query_relation = args.queries.relation[query];
  const int64_t relations = lists.relations;
  const MaskedTriples masked = args.queries.masked_triples[query];
  float* values = args.evidence_values + query * args.evidence_capacity * kEvidenceFeatureCount;
  int32_t* votes = args.votes + worker * args.evidence_capacity;
  int32_t* voted_slots = args.voted_slots + worker * args.evidence_capacity;
  SlotMap slots = create_slot_map(args.workers, worker, args.evidence_entity + query * args.evidence_capacity);
  const auto get_slot = [&](int32_t entity) {
    return find_or_insert_slot(slots, entity, [&](int64_t new_slot) {
      votes[new_slot] = 0;
      for (int feature = 0; feature < kEvidenceFeatureCount; ++feature)
        values[new_slot * kEvidenceFeatureCount + feature] = 0;
    });
  };
  const auto get_features = [&](int32_t entity) { return values + int64_t{get_slot(entity)} * kEvidenceFeatureCount; };
  // The smallest key of a rule for `query_relation` whose first step is the relation of `run`.
  const auto get_base_key = [&](int32_t run) {
    return (query_relation * relations + lists.relation[run]) * (relations + 1);
  };
  get_features(static_cast<int32_t>(query_entity))[kIsQueryEntity] = 1;

  // One-step rules: each run's rule, if there is one, supports the neighbours in that run.
  const EdgeSample one_step = plan_edge_sample(lists, query_entity, args.max_one_step_edges);
  for (int32_t run = one_step.run_begin; run < one_step.run_end; ++run) {
    const int64_t search_key = get_base_key(run) + relations;
    const int64_t rule = lower_bound(args.key, args.rules, search_key);
    if (rule == args.rules || args.key[rule] != search_key) continue;
    for_each_edge(lists, run, one_step.max_edges_per_run, masked, [&](int32_t, int32_t candidate) {
      update_max(get_features(candidate)[kOneStepMax], args.confidence[rule]);
    });
  }

  // Two-step rules. A neighbour's runs and the rules in [rule_begin, rule_end) are both sorted by the second relation,
  // so a merge join matches them.
  const EdgeSample first_step = plan_edge_sample(lists, query_entity, args.max_first_step_edges);
  int64_t remaining_edges = args.max_second_step_edges;
  for (int32_t run = first_step.run_begin; run < first_step.run_end; ++run) {
    const int64_t base_key = get_base_key(run);
    const int64_t rule_begin = lower_bound(args.key, args.rules, base_key);
    const int64_t rule_end = lower_bound(args.key, args.rules, base_key + relations);
    for_each_edge(lists, run, first_step.max_edges_per_run, masked, [&](int32_t, int32_t neighbor) {
      int64_t rule = rule_begin;
      for (int32_t second_run = lists.ptr[neighbor]; second_run < lists.ptr[neighbor + 1] && rule < rule_end;
           ++second_run) {
        const int64_t search_key = base_key + lists.relation[second_run];
        const int64_t length = get_run_length(lists, second_run);
        while (rule < rule_end && args.key[rule] < search_key) ++rule;
        if (rule == rule_end || args.key[rule] != search_key || length > lists.max_run_length) continue;
        remaining_edges -= length;
        if (remaining_edges < 0) return;
        const float confidence = args.confidence[rule];
        const float sqrt_confidence = sqrtf(confidence);
        for_each_edge(lists, second_run, length, masked, [&](int32_t, int32_t candidate) {
          if (candidate == query_entity) return;
          float* features = get_features(candidate);
          update_max(features[kTwoStepMax], confidence);
          features[kTwoStepSum] += confidence;
          features[kTwoStepSqrtSum] += sqrt_confidence;
        });
      }
    });
  }

  // Siblings, for each first-step edge. They are the neighbour's own neighbours under the inverse relation.
  for (int32_t run = first_step.run_begin; run < first_step.run_end; ++run) {
    const int64_t inverse_relation = (lists.relation[run] + relations / 2) % relations;
    for_each_edge(lists, run, first_step.max_edges_per_run, masked, [&](int32_t, int32_t neighbor) {
      // Each sibling votes for its own answers to `query_relation`.
      int32_t voter_count = 0;
      int32_t candidate_count = 0;
      for_each_edge(
          lists, find_run(lists, neighbor, inverse_relation), args.max_siblings / first_step.edge_count, masked,
          [&](int32_t, int32_t sibling) {
            const int32_t answer_run = sibling == query_entity ? -1 : find_run(lists, sibling, query_relation);
            if (answer_run < 0) return;
            ++voter_count;
            for_each_edge(lists, answer_run, args.max_sibling_answers, masked, [&](int32_t, int32_t candidate) {
              const int32_t slot = get_slot(candidate);
              if (votes[slot]++ == 0) voted_slots[candidate_count++] = slot;
            });
          });
      // A candidate's confidence is its fraction of the votes, with a pseudo-count of 2. Reset `votes` for the next
      // edge.
      const float vote_weight = 1.0f / static_cast<float>(voter_count + 2);
      const float edge_weight = 1.0f / static_cast<float>(first_step.edge_count);
      for (int32_t index = 0; index < candidate_count; ++index) {
        float* features = values + int64_t{voted_slots[index]} * kEvidenceFeatureCount;
        const float confidence = vote_weight * static_cast<float>(votes[voted_slots[index]]);
        update_max(features[kSiblingMax], confidence);
        features[kSiblingMean] += edge_weight * confidence;
        features[kSiblingSquareSum] += confidence * confidence;
        votes[voted_slots[index]] = 0;
      }
    });
  }
  args.evidence_count[query] = slots.count;
}

}  // namespace kgfast
