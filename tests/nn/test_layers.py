import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pyro_ehr.nn.heads import ConvolutionHead, GRUHead, TransformerHead
from pyro_ehr.nn.neighbours import latest_step, next_step, previous_step
from pyro_ehr.nn.optim import OrthogonalAdam
from pyro_ehr.nn.risk import Embedding
from pyro_ehr.nn.stacked import StackedBatchNorm
from pyro_ehr.nn.summaries import Inputs

HEADS = {
    "transformer": lambda: TransformerHead(2, 8, layers=2, heads=2, feed_forward=12, dropout=0.0),
    "gru": lambda: GRUHead(2, 8, layers=2, dropout=0.0),
    "tcn": lambda: ConvolutionHead(2, 8, layers=4, dropout=0.0),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_step_sees_its_own_members_and_stays_past_and_nothing_else(name):
    tokens = torch.randn(2, 3, 7, 8, requires_grad=True)
    reach = torch.autograd.grad(HEADS[name]()(tokens)[1, 2, 4].square().sum(), tokens)[0].any(-1)
    assert reach.nonzero().tolist() == [[1, 2, step] for step in range(5)]


def test_the_transformer_is_torchs_encoder_with_a_causal_mask():
    head, tokens = HEADS["transformer"](), torch.randn(2, 3, 7, 8)
    expected = tokens[1]
    for own in head.layers:
        stock = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True)
        names = {"self_attn.in_proj_": own.project, "self_attn.out_proj.": own.merge}
        for name, layer in (names | {"linear1.": own.widen, "linear2.": own.narrow}).items():
            layer.bias.data.normal_()
            stock.load_state_dict({f"{name}weight": layer.weight[1].T, f"{name}bias": layer.bias[1, 0]}, strict=False)
        expected = stock(expected, nn.Transformer.generate_square_subsequent_mask(7))
    assert_close(head(tokens)[1], expected)


def test_batch_norm_leaves_out_ended_stays_and_learns_the_statistics():
    norm, x = StackedBatchNorm(2, 3), 5 + 2 * torch.randn(2, 400, 3)
    x[:, 300:] = 1e3
    alive = torch.arange(300)
    for _ in range(int(12 / norm.MOMENTUM)):
        trained = norm(x, alive)[:, :300]
    assert_close(trained[1], F.batch_norm(x[1, :300], None, None, training=True), atol=1e-4, rtol=0)
    assert_close(norm.eval()(x, alive)[:, :300], trained, atol=0.02, rtol=0)


def test_feature_dropout_takes_whole_features_and_follows_the_seed():
    embedding, series = Embedding(1, 2 * 6, 1, 4, feature_dropout=0.5), torch.randn(50, 3, 2, 6, requires_grad=True)
    inputs = Inputs(series, torch.zeros(50, 3, 1))
    tokens, again = (embedding(inputs, seed=1) for _ in range(2))
    assert_close(tokens, again)
    kept = (torch.autograd.grad(tokens.sum(), series)[0] != 0).float().mean((1, 2))
    assert set(kept.flatten().tolist()) == {0, 1}
    assert kept.mean() == pytest.approx(0.5, abs=0.1)


def test_neighbours():
    mask = torch.tensor([0, 1, 0, 0, 1, 1, 0]).bool()[:, None]
    assert latest_step(mask)[:, 0].tolist() == [-1, 1, 1, 1, 4, 5, 5]
    assert previous_step(mask)[:, 0].tolist() == [-1, -1, 1, 1, 1, 4, 5]
    assert next_step(mask)[:, 0].tolist() == [1, 4, 4, 4, 5, -1, -1]


def test_orthogonal_adam_moves_matrices_along_the_polar_factor_and_the_rest_as_adam():
    matrix, vector = nn.Parameter(torch.zeros(4, 9)), nn.Parameter(torch.zeros(3))
    matrix.grad, vector.grad = torch.randn(4, 9) * torch.tensor([[1.0], [3], [10], [30]]), torch.tensor([5, -0.1, 2])
    left, _, right = torch.linalg.svd(matrix.grad, full_matrices=False)
    OrthogonalAdam([matrix, vector], [matrix], lr=0.1).step()
    assert_close(left.T @ matrix @ right.T / (-0.1 * OrthogonalAdam.GAIN), torch.eye(4), atol=0.35, rtol=0)
    assert_close(vector.detach(), torch.tensor([-0.1, 0.1, -0.1]))
