"""Linear maps for attention, and modules whose shapes are inferred from their first input or from a loaded state."""

import torch
from torch import Tensor, nn

from kgfast._checks import FLOAT_DTYPES, check_tensor, is_autocast_enabled
from kgfast._torch_compat import LoadStateCallbacks


class Projection(nn.Linear):
    """A linear map that can be folded into an attention vector.

    `in_features` is 0 until a lazy layer is initialized. The compiler requires that `weight` is not read before then.
    """

    def reset_parameters(self) -> None:
        if self.in_features:
            nn.init.xavier_uniform_(self.weight)
            if self.bias is not None:
                nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, attention: Tensor | None = None, fold_only: bool = False) -> Tensor:
        """Returns `W x`, or with `attention` the scores `a_h . W_h x` of each head h.

        Args:
            input: `[N, F]`.
            attention: `[1, H, C]`. It is multiplied into `W` first, so the product with `input` has only H columns.
            fold_only: Return that folded `[H, F]` matrix instead of the `[N, H]` scores. This is an option of
                `forward` so that the call initializes a lazy layer and runs hooks.
        """
        if attention is None:
            return super().forward(input)
        folded_weight = (attention[0].unsqueeze(2) * self.weight.unflatten(0, attention.shape[1:])).sum(1)
        return folded_weight if fold_only else nn.functional.linear(input, folded_weight)


class _LazyProjection(LoadStateCallbacks, nn.LazyLinear, Projection):
    cls_to_become = Projection
    reset_parameters = Projection.reset_parameters

    def initialize_parameters(self, input: Tensor, attention: Tensor | None = None, fold_only: bool = False) -> None:
        in_features = int(input.shape[-1])  # the size may be symbolic under `torch.compile`
        # A weight that is created under inference mode could never be trained.
        with torch.inference_mode(False):
            super().initialize_parameters(torch.empty(0, in_features))

    def finish_loading(self) -> None:
        if not isinstance(self.weight, nn.UninitializedParameter):
            self.in_features = self.weight.shape[1]


def make_projection(in_features: int, out_features: int, bias: bool = False) -> Projection:
    """Returns a `Projection`. If `in_features` is -1, it is inferred by the first call or by `load_state_dict`."""
    if in_features == -1:
        return _LazyProjection(out_features, bias)
    return Projection(in_features, out_features, bias)


def check_input(
    linear: nn.Linear, name: str, input: Tensor, row_count: int | str = "N", *, sparse: bool = False
) -> None:
    """Checks that `linear` accepts `input`. The error names the argument `name`, where torch's would name "mat1".

    This is not a method, because a lazy module changes class in its first call, and the compiler then loses its
    methods. The compiler may also trace that call twice, and needs the same steps before and after initialization.
    """
    check_tensor(name, input, FLOAT_DTYPES, (row_count, linear.in_features or "F"), sparse=sparse)
    # Compiled code must not read a weight that may be uninitialized, so there the matrix product checks the dtype.
    if torch.compiler.is_compiling() or not linear.in_features:
        return
    if input.dtype != linear.weight.dtype and not is_autocast_enabled(input):
        raise TypeError(f"{name} must be {linear.weight.dtype} like the layer, not {input.dtype}")


class Resizable(LoadStateCallbacks):
    """A module whose tensor shapes depend on a graph's statistics. `load_state_dict` resizes them to the state's."""

    def prepare_to_load(self, state: dict[str, Tensor], prefix: str) -> None:
        for name, tensor in (*self.named_buffers(recurse=False), *self.named_parameters(recurse=False)):
            saved_tensor = state.get(prefix + name)
            if saved_tensor is not None and saved_tensor.shape != tensor.shape:
                tensor.data = tensor.new_empty(saved_tensor.shape)
