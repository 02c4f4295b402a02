"""The operators that have PyTorch's names, against PyTorch, with and without special values."""

import math

import pytest
import torch
import torch.nn.functional as F

from warpfold import ops

SCALE, BIAS = torch.linspace(-1, 2, 6), torch.linspace(0, 1, 6)
PICKS = torch.arange(2 * 6 * 5 * 3).reshape(2, 6, 5, 3) * 5 % 6
LABELS = PICKS[..., 0]
WEIGHTS = torch.linspace(-1, 1, 4 * 3 * 9).reshape(4, 3, 3, 3)
KEYS = torch.linspace(-2, 2, 2 * 6 * 7 * 6).reshape(2, 6, 7, 6).sin()


def scatter_case(ours, theirs):
    return (
        lambda x: ops.scatter(x, PICKS, x[..., :3], reduce=ours),
        lambda x: x.scatter_reduce(-1, PICKS, x[..., :3], theirs),
    )


CASES = {
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: x.softmax(1)),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1)),
    "logsumexp": (lambda x: ops.logsumexp(x, [1, 3]), lambda x: x.logsumexp([1, 3])),
    "topk": (lambda x: ops.topk(x, 3)[0], lambda x: x.topk(3)[0]),
    "topk, smallest": (
        lambda x: ops.topk(x, 3, largest=False)[0],
        lambda x: x.topk(3, largest=False)[0],
    ),
    "sort": (lambda x: ops.sort(x, 2)[0], lambda x: x.sort(dim=2, stable=True)[0]),
    "argsort, descending": (
        lambda x: ops.argsort(x.round(), descending=True),
        lambda x: x.round().argsort(stable=True, descending=True),
    ),
    "layer_norm": (
        lambda x: ops.layer_norm(x, SCALE, BIAS),
        lambda x: F.layer_norm(x, [6], SCALE, BIAS),
    ),
    "rms_norm": (lambda x: ops.rms_norm(x, SCALE), lambda x: F.rms_norm(x, [6], SCALE, 1e-5)),
    "group_norm": (
        lambda x: ops.group_norm(x, SCALE, BIAS, 3),
        lambda x: F.group_norm(x, 3, SCALE, BIAS),
    ),
    "l2_normalize": (ops.l2_normalize, lambda x: F.normalize(x, dim=-1)),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, LABELS, ignore_index=3),
        lambda x: F.cross_entropy(x.movedim(-1, 1), LABELS, ignore_index=3, reduction="none"),
    ),
    "gather": (lambda x: ops.gather(x, PICKS), lambda x: x.gather(-1, PICKS)),
    "scatter, sum": scatter_case("sum", "sum"),
    "scatter, prod": scatter_case("prod", "prod"),
    "scatter, max": scatter_case("max", "amax"),
    "segment_reduce": (
        lambda x: ops.segment_reduce(x, torch.tensor([0, 0, 2]), 0, "max"),
        lambda x: torch.segment_reduce(x, "max", offsets=torch.tensor([0, 0, 2])),
    ),
    "conv2d": (
        lambda x: ops.conv2d(x, WEIGHTS, [2, 1], 1, groups=2),
        lambda x: F.conv2d(x, WEIGHTS, None, [2, 1], 1, groups=2),
    ),
    "max_pool": (
        lambda x: ops.max_pool(x, 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    ),
    "average_pool": (
        lambda x: ops.average_pool(x, 3, 2, 1, ceil_mode=True, count_padding=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "attention": (
        lambda x: ops.attention(KEYS[:, :, :5], KEYS[:, :, 2:], x),
        lambda x: F.scaled_dot_product_attention(KEYS[:, :, :5], KEYS[:, :, 2:], x),
    ),
}


@pytest.mark.parametrize("special", [0.0, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_pytorchs_result(name, special):
    x = torch.randn(2, 6, 5, 6, generator=torch.Generator().manual_seed(0))
    x[0, 1, 2, 3] = special
    ours, theirs = CASES[name]
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-4, atol=1e-5, equal_nan=True)
