"""torch.nn's layers and losses one by one, since each brings operators and argument types of its own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import Lambda, Twins

# Each sits between two convolutions, so it also meets the channels_last rewrite. Its input is 2 x 4 x 6 x 6.
LAYERS = {
    "norms": lambda: nn.Sequential(
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.LocalResponseNorm(2),
        nn.LayerNorm(6),
        nn.RMSNorm(6),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        nn.BatchNorm2d(4).eval(),
    ),
    "activations": lambda: nn.Sequential(
        nn.PReLU(4),
        nn.ELU(inplace=True),
        nn.Hardswish(),
        nn.Mish(),
        nn.LogSigmoid(),
        nn.Softplus(),
        nn.GELU("tanh"),
        nn.Softmax2d(),
    ),
    "pools": lambda: nn.Sequential(
        nn.MaxPool2d(2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 1, 1),
        nn.LPPool2d(2, 2, 1),
        nn.AdaptiveMaxPool2d(4),
        nn.AdaptiveAvgPool2d(3),
    ),
    "fractional pool": lambda: nn.FractionalMaxPool2d(2, 4),
    "resampling": lambda: nn.Sequential(
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(size=8, mode="bilinear"),
        nn.Upsample(size=6, mode="bicubic"),
        nn.PixelUnshuffle(2),
        nn.PixelShuffle(2),
        nn.ChannelShuffle(2),
    ),
    "padding": lambda: nn.Sequential(
        nn.ReflectionPad2d(1), nn.ReplicationPad2d(1), nn.CircularPad2d(1), nn.ConstantPad2d(-1, 2.0)
    ),
    "convolutions": lambda: nn.Sequential(
        nn.ConvTranspose2d(4, 4, 3, 2, output_padding=1),
        nn.Conv2d(4, 4, 3, groups=4),
        nn.Conv2d(4, 4, 3, dilation=2),
        nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect"),
    ),
    "other ranks": lambda: nn.Sequential(
        nn.Flatten(2),
        nn.Conv1d(4, 4, 1),
        nn.Unflatten(2, (2, 3, 6)),
        nn.Conv3d(4, 4, 1),
        nn.Dropout3d(),
        nn.Flatten(2, 3),
    ),
    "folding": lambda: nn.Sequential(nn.Unfold(2), nn.Fold(6, 2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    "recurrent": lambda: Lambda(
        lambda m, x: m.lstm(x.flatten(0, 1))[0].view(2, 4, 6, 6), lstm=nn.LSTM(6, 3, bidirectional=True)
    ),
    "bilinear": lambda: Lambda(lambda m, x: m.layer(x, x.flip(1)), layer=nn.Bilinear(6, 6, 6)),
    "bags": lambda: Lambda(
        lambda m, x: x + m.bag(torch.arange(6).view(2, 3))[:, None, None], bag=nn.EmbeddingBag(6, 6)
    ),
    "sampling": lambda: Lambda(lambda m, x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)),
    "indexing": lambda: Lambda(
        lambda m, x: (
            x.index_add(1, torch.tensor([0, 0]), x[:, [1, 2]])
            .cumsum(2)
            .topk(4, 3)[0]
            .repeat(1, 1, 2, 1)
            .roll(1, 2)
            .tril()
        )
    ),
    "linear algebra": lambda: Lambda(
        lambda m, x: (
            torch.linalg.solve(x @ x.mT + torch.eye(6), torch.einsum("ncij,ncjk->ncik", x, x)) + torch.cdist(x, x + 1)
        )
    ),
    "losses": lambda: Lambda(
        lambda m, x: (
            x
            + F.smooth_l1_loss(x, x.flip(0))
            + F.binary_cross_entropy(x.sigmoid(), x.detach().flip(1).sigmoid())
            + F.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean")
            + F.cross_entropy(x, x.argmin(1), x.new_tensor([1, 2, 3, 4]), ignore_index=1, label_smoothing=0.1)
            + F.cosine_similarity(x, x.flip(2)).mean()
        )
    ),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_eagers_results(name, dtype):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), LAYERS[name](), nn.Conv2d(4, 2, 1)).to(dtype)
    tolerance = {"rtol": 1e-6, "atol": 1e-8} if dtype is torch.float64 else {"rtol": 2e-3, "atol": 2e-4}
    twins = Twins(
        model, lambda m, x: m(x).sin().mean(), lambda m: torch.optim.SGD(m.parameters(), 1e-3), tolerance=tolerance
    )
    assert twins.train(10, lambda: [torch.randn(2, 3, 8, 8, dtype=dtype)]).scheduled_fraction == 1
