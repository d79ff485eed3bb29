"""Everything that the path model counts in a graph.

Statistics of relation pairs and of rules are estimated from an evenly spaced sample of each relation's triples. They
are stored as sorted keys with values, only for the keys that occur, and for at most `get_key_limit` keys. Saved runs
recompute them on loading, so a change to the sampling, or to the order of the float32 sums, changes their scores.
"""

from kgfast.data.edges import Adjacency
from kgfast.rules.cooccurrence import estimate_cooccurrences
from kgfast.rules.features import FeatureExtractor
from kgfast.rules.marginals import Marginals
from kgfast.rules.rule_mining import mine_rules


class RelationStatistics:
    """The statistics of one graph.

    Attributes:
        adjacency: The graph.
        lists: The graph's runs, in the layout that the path kernels read.
        rules: The mined rules of one and two hops.
        features: Computes the features of relations and entities.
    """

    def __init__(self, adjacency: Adjacency) -> None:
        marginals = Marginals(adjacency)
        sample = marginals.sample_triples()
        cooccurrences = estimate_cooccurrences(marginals, sample)
        rules, rule_supports = mine_rules(marginals, cooccurrences, sample)

        self.adjacency = adjacency
        self.num_directed_relations = marginals.num_directed_relations
        self.lists = marginals.lists
        self.rules = rules
        self.features = FeatureExtractor(marginals, cooccurrences, rules, rule_supports, sample)
