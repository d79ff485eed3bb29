"""The weights of the path model. paths.py has its equations."""

import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from kgfast._torch_state import use_seed
from kgfast.ops.reference.follow_paths import NUM_ENTITY_FEATURES, PATH_WIDTH, PathWeights
from kgfast.ops.reference.rule_evidence import NUM_EVIDENCE_FEATURES
from kgfast.rules.features import NUM_RELATION_FEATURES

PRETRAINED_WEIGHTS_PATH = Path(__file__).with_name("paths.safetensors")  # written by scripts/pretrain_paths.py
NUM_LAYERS = 6

_RELATION_HIDDEN_WIDTH = 48


class PathNetwork(nn.Module):
    """The path model's parameters. Their names are keys of saved runs and of the pretrained weights.

    Attributes:
        describe: Encodes a relation's features.
        for_layers: Maps an encoded relation to the vector that multiplies its messages in each layer.
        for_goal: Maps an encoded query relation to the biases of the first state and of the output's hidden layer.
        walk: The weights that the message-passing kernel reads.
    """

    def __init__(self) -> None:
        super().__init__()
        self.describe = nn.Sequential(
            nn.Linear(NUM_RELATION_FEATURES, _RELATION_HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_RELATION_HIDDEN_WIDTH, PATH_WIDTH),
            nn.ReLU(),
        )
        self.for_layers = nn.Linear(PATH_WIDTH, NUM_LAYERS * PATH_WIDTH)
        self.for_goal = nn.Linear(PATH_WIDTH, 2 * PATH_WIDTH)
        self.walk = nn.ParameterDict(
            {
                "start": _sample_projection(NUM_ENTITY_FEATURES + NUM_EVIDENCE_FEATURES, PATH_WIDTH),
                "hidden": _sample_projection(PATH_WIDTH, PATH_WIDTH),
                "mix": _sample_projection(NUM_LAYERS, 2 * PATH_WIDTH, PATH_WIDTH),
                "prior": 0.1 * torch.randn(PATH_WIDTH),
                "gate": 0.1 * torch.randn(PATH_WIDTH),
                "out": 0.1 * torch.randn(PATH_WIDTH),
                "bias": torch.zeros(NUM_LAYERS, PATH_WIDTH),
                "norm_shift": torch.zeros(NUM_LAYERS, PATH_WIDTH),
                "norm_scale": torch.full((NUM_LAYERS, PATH_WIDTH), 0.5),
                "sharing": torch.rand(NUM_LAYERS, PATH_WIDTH),
            }
        )

    @classmethod
    def load_weights(cls, state_dict: dict[str, Tensor] | None, device: torch.device) -> "PathNetwork":
        """Returns a frozen network with `state_dict`, or with the pretrained weights if that is None."""
        with use_seed(0, torch.device("cpu")):  # initialization must not advance the caller's random state
            network = cls()
        network.load_state_dict(
            safetensors.torch.load_file(PRETRAINED_WEIGHTS_PATH) if state_dict is None else state_dict
        )
        return network.to(device).requires_grad_(False)

    @property
    def weights(self) -> PathWeights:
        """The parameters of `walk`, under the names that the kernel uses."""
        parameters = self.walk
        return PathWeights(
            start=parameters["start"],
            prior=parameters["prior"],
            gate=parameters["gate"],
            out=parameters["out"],
            hidden=parameters["hidden"],
            mix=parameters["mix"],
            bias=parameters["bias"],
            norm_scale=parameters["norm_scale"],
            norm_shift=parameters["norm_shift"],
            sharing=parameters["sharing"],
        )

    def compute_relation_vectors(self, relation_features: Tensor) -> Tensor:
        """Maps `[..., NUM_RELATION_FEATURES]` to `[..., NUM_LAYERS, WIDTH]`."""
        return self.for_layers(self.describe(relation_features)).unflatten(-1, (NUM_LAYERS, PATH_WIDTH)) + 0.5

    def compute_query_biases(self, query_relation_features: Tensor) -> Tensor:
        """Maps `[..., NUM_RELATION_FEATURES]` to `[..., 2, WIDTH]`: the input bias and the output bias."""
        return self.for_goal(self.describe(query_relation_features)).unflatten(-1, (2, PATH_WIDTH))


def _sample_projection(*shape: int) -> Tensor:
    """Returns normal random matrices `[..., fan_in, fan_out]` with variance `1 / fan_in`."""
    return torch.randn(shape) / math.sqrt(shape[-2])
