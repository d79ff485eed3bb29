"""The self-distillation loss of decentRL."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from kgfast._checks import FLOAT_DTYPES, INDEX_DTYPES, check_range, check_tensor
from kgfast.nn._lazy import check_input, make_projection
from kgfast.ops.info_nce import info_nce

OBJECTIVES = ("auto", "infonce", "l2")


class AutoDistiller(nn.Module):
    """A contrastive loss that trains an entity's output to identify its input embedding.

        loss_i = -log(f(g_i, e_i) / sum_j f(g_i, e_j)),   f(g, e) = exp(g . W stop_gradient(e))

    These are decentRL's equations 6 to 8. The output `g` is the student and the embedding `e` is the teacher. An
    embedding gets no gradient as a teacher. It learns only as a neighbour, through other entities' outputs, which is
    the second term of equation 8. The bias of equation 6 cancels in the ratio, so it is omitted.

    Args:
        output_channels: The width of `g`.
        embedding_channels: The width of `e`.
        num_negatives: The number of negatives that each call samples for all its rows. None uses every entity.
        nonlinear: Map `g` by `LayerNorm(ReLU(W g + c))`, as the authors' code does for alignment.
        objective: `"auto"`, or one of the paper's ablations, in which the teachers learn too: `"infonce"` is the same
            loss, and `"l2"` is one minus the cosine with the entity's own embedding.
    """

    def __init__(
        self,
        output_channels: int,
        embedding_channels: int,
        num_negatives: int | None = 64,
        *,
        nonlinear: bool = False,
        objective: str = "auto",
    ) -> None:
        super().__init__()
        if output_channels < 1 or embedding_channels < 1:
            raise ValueError(
                f"output_channels and embedding_channels must be positive, not {output_channels, embedding_channels}"
            )
        if num_negatives is not None and num_negatives < 1:
            raise ValueError(f"num_negatives must be positive or None, not {num_negatives}")
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {OBJECTIVES}, not {objective!r}")
        self.num_negatives = num_negatives
        self.objective = objective
        self.lin = make_projection(output_channels, embedding_channels, bias=nonlinear)
        self.norm = nn.LayerNorm(embedding_channels, eps=1e-6) if nonlinear else None

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        if self.norm is not None:
            self.norm.reset_parameters()

    def forward(
        self,
        outputs: Tensor,
        embeddings: Tensor,
        index: Tensor | None = None,
        negatives: Tensor | None = None,
        *,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Returns the mean loss over the batch.

        Args:
            outputs: `[B, output_channels]`.
            embeddings: `[N, embedding_channels]`, the full embedding table.
            index: `[B]`, each output's row in the table. Default: output i belongs to row i.
            negatives: `[K]` or `[B, K]` rows of the table to use instead of a uniform sample.
            bias: `[N]`, added to each entity's scores. The authors' code learns one.
        """
        check_input(self.lin, "outputs", outputs, "B")
        check_tensor("embeddings", embeddings, FLOAT_DTYPES, ("N", self.lin.out_features), device=outputs.device)
        num_entities = embeddings.shape[0]
        if index is None:
            if outputs.shape[0] != num_entities:
                raise ValueError(
                    f"index is required, because outputs has {outputs.shape[0]} rows and embeddings has {num_entities}"
                )
            index = torch.arange(num_entities, device=embeddings.device)
        else:
            check_tensor("index", index, INDEX_DTYPES, (outputs.shape[0],), device=outputs.device)
            check_range("index", index, num_entities)
        students = self.lin(outputs) if self.norm is None else self.norm(self.lin(outputs).relu())
        if self.objective == "l2":
            return 1 - cosine_similarity(students, embeddings.index_select(0, index)).mean()
        if negatives is None and self.num_negatives is not None:
            negatives = torch.randint(num_entities, (self.num_negatives,), device=embeddings.device)
        teachers = embeddings.detach() if self.objective == "auto" else embeddings
        return info_nce(students, teachers, index, negatives, bias=bias)
