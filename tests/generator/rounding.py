"""Makes eager round otherwise, to show which of a program's results hang on their last bits."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ROUNDS = frozenset(
    """add sub rsub mul div addcmul addcdiv lerp pow sqrt rsqrt reciprocal exp expm1 log log1p sin cos tanh sigmoid gelu
    silu softplus mm addmm bmm mv dot convolution sum mean var std cumsum logsumexp linalg_vector_norm softmax
    log_softmax softmax_backward_data log_softmax_backward_data mse_loss smooth_l1_loss nll_loss_forward
    binary_cross_entropy_with_logits native_batch_norm native_layer_norm native_group_norm mkldnn_rnn_layer
    scaled_dot_product_flash_attention_for_cpu""".split()  # noqa: SIM905
)
_SUMS = frozenset(["mm", "addmm", "bmm", "sum", "native_layer_norm_backward", "native_batch_norm_backward"])


def _floats_in(values):
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.layout is torch.strided]


class OtherRounding(TorchDispatchMode):
    """Moves results by about a unit of their last place. Whole numbers stay, since every kernel must get them exact."""

    def __init__(self, seed):
        super().__init__()
        self._random = np.random.default_rng(seed)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in _SUMS and not any(tensor.isnan().any() for tensor in _floats_in(args)):
            # Terms that overflow both ways give NaN or an infinity, by the order of the sum and by fused multiply-adds.
            for tensor in _floats_in(result):
                tensor.masked_fill_(tensor.isnan(), torch.inf)
        if operator.overloadpacket.__name__.strip("_").removesuffix("_backward") in _ROUNDS:
            for tensor in _floats_in(result):
                self._move(tensor)
        return result

    def _move(self, tensor):
        values = tensor.detach().double().numpy()
        units = self._random.integers(-1, 2, values.shape) * (values != np.rint(values))
        tensor.data.copy_(torch.as_tensor(values * (1 + units * torch.finfo(tensor.dtype).eps)))
