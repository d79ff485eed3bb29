"""Statistics that are counted from a graph without training: rules, co-occurrence, missing-link rates and paths.

Relations are *directed*: relation `r` has the inverse `r + num_relations`. In shapes, R is the number of directed
relations, N the number of entities and Q the number of queries. A *run* is the list of one entity's edges under one
directed relation. A rule `body => head` has a *support*, the number of instances of its body for which its head holds
too, and a *confidence*, which is that support as a fraction of all instances of its body.
"""
