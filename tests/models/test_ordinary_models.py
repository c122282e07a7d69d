"""Any ordinary module and data set trains."""

import numpy as np
import pytest
import torch
from own_models import LABELS, MASKS, OUTPUTS, TOKENS, Bag, Returning, tokens
from torch import nn
from torch.utils.data import TensorDataset

import hedgerow as api
from hedgerow.common.errors import InputError

HONEST = {"clients": 4, "rounds": 2, "device": "cpu", "strategy": "mean", "attack": "none"}


def trained(factory, **settings):
    run = api.run(model=factory, **HONEST | settings)
    assert run.summary["dropped_replies"] == run.summary["skipped_rounds"] == 0
    return run


@pytest.mark.parametrize("batching", ["vmap", "loop"])
@pytest.mark.parametrize("form", OUTPUTS)
def test_logits_in_any_wrapping_train_as_plain_ones(form, batching):
    # Some clients' last batch is of one sample.
    runs = [trained(lambda w=wrap: Returning(w), batch_size=359, batching=batching) for wrap in (OUTPUTS[form], plain)]
    torch.testing.assert_close(runs[0].state_dict(), runs[1].state_dict())
    assert runs[0].accuracy == runs[1].accuracy


def plain(logits):
    return logits


def test_a_regression_may_drop_its_last_dimension():
    x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    np.savez("data.npz", x=x, y=x.sum(dim=1))
    run = trained(lambda: nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)), dataset="data.npz:task=regression", rounds=10)
    assert run.summary["loss"] < 0.01


def test_outputs_of_another_shape_are_refused():
    with pytest.raises(InputError, match=r"shape \(batch, 10\)"):
        trained(lambda: Returning(torch.t))


@pytest.mark.parametrize("batching", ["vmap", "loop"])
def test_token_ids_train_a_sparse_embedding_as_a_dense_one(batching):
    runs = [trained(lambda s=s: Bag(s), dataset=tokens(), rounds=25, batching=batching) for s in (True, False)]
    torch.testing.assert_close(runs[0].state_dict(), runs[1].state_dict())
    assert runs[0].accuracy > 0.9


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_token_ids_may_come_from_a_file(dtype):
    np.savez("data.npz", x=TOKENS.numpy().astype(dtype), y=LABELS)
    torch.testing.assert_close(
        trained(Bag, dataset="data.npz").state_dict(), trained(Bag, dataset=tokens()).state_dict()
    )


def test_ids_beyond_float32_stay_exact():
    class Hashing(Bag):
        def forward(self, ids):
            return super().forward(ids.long() % 16)

    large = trained(Hashing, dataset=TensorDataset(TOKENS + 2**40, LABELS))
    torch.testing.assert_close(large.state_dict(), trained(Bag, dataset=tokens()).state_dict())


ROWS = list(zip(TOKENS, MASKS, LABELS, strict=True))


@pytest.mark.parametrize(
    "items",
    [
        [{"input_ids": ids.tolist(), "attention_mask": mask.tolist(), "labels": int(y)} for ids, mask, y in ROWS],
        [({"input_ids": ids, "attention_mask": mask.bool()}, y) for ids, mask, y in ROWS],
        [((ids, mask.float()), y) for ids, mask, y in ROWS],
        TensorDataset(TOKENS, MASKS, LABELS),
    ],
    ids=["dictionaries", "named inputs", "pairs", "columns"],
)
def test_inputs_of_several_parts_reach_the_model_as_its_arguments(items):
    class Unpacking(Bag):
        def forward(self, both):
            return super().forward(both[:, :4].long(), both[:, 4:])

    expected = trained(Unpacking, dataset=TensorDataset(torch.cat([TOKENS, MASKS], dim=1), LABELS))
    torch.testing.assert_close(trained(Bag, dataset=items).state_dict(), expected.state_dict())


def test_batch_norm_on_one_pixel_skips_a_last_batch_of_one():
    def model():
        return nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 10, 8), nn.BatchNorm2d(10), nn.Flatten())

    assert trained(model, batch_size=359).state_dict()["2.num_batches_tracked"] == 10


def test_a_lazy_recurrent_model_with_a_norm_that_stays_frozen():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.gru, self.out = nn.BatchNorm1d(8), nn.GRU(8, 6, batch_first=True), nn.LazyLinear(10)

        def train(self, mode=True):
            super().train(mode).norm.eval()
            return self

        def forward(self, x):
            return self.out(self.gru(self.norm(x))[0].flatten(1))

    run = trained(Odd, attack="noise", byzantine=1)
    assert not run.state_dict()["norm.running_mean"].any()
