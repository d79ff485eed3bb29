"""Knowledge graphs: vocabularies, triples, values, updates and splits."""

from kgfast.data.insertion import Extension
from kgfast.data.knowledge_graph import KnowledgeGraph, Vocabulary

__all__ = ["Extension", "KnowledgeGraph", "Vocabulary"]
