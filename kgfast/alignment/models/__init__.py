"""The alignment models, one per module, and the registry of their recipes."""

from kgfast.alignment.models.base import AlignmentRecipe
from kgfast.alignment.models.decentrl import DecentRecipe, GATRecipe
from kgfast.alignment.models.reflection import ReflectionRecipe

ALIGNMENT_RECIPES: dict[str, AlignmentRecipe] = {
    "default": ReflectionRecipe(),
    "paper": DecentRecipe(),
    "gat": GATRecipe(),
}

__all__ = ["ALIGNMENT_RECIPES", "AlignmentRecipe"]
