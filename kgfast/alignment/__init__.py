"""Entity alignment: finding the pairs of entities in two graphs that denote the same thing.

Terms used throughout this package:

- A *pair* is `(left entity id, right entity id)`. Each graph has its own ids.
- A *known pair* is supplied by the user. An entity in no known pair is *unpaired*.
- An entity's *counterpart* is the same entity in the other graph. A *dangling* entity has none.
- An *anchor* is a known or predicted pair that serves as evidence for pairs of its neighbors.
"""
