"""Flower Datasets' partitioners deal the same rows here as they do by themselves."""

import numpy as np
import pytest

import hedgerow as api
from hedgerow.common.errors import InputError
from hedgerow.tasks import PARTITIONS, partition
from hedgerow.tasks.flower_datasets import spec_of

LABELS = np.sort(np.arange(600) % 6)
RUN = {"clients": 3, "device": "cpu", "strategy": "mean", "attack": "none"}


@pytest.fixture
def library():
    return pytest.importorskip("flwr_datasets.partitioner")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("DirichletPartitioner", {"num_partitions": 3, "alpha": 0.5, "self_balancing": True}),
        ("DirichletPartitioner", {"num_partitions": 3, "alpha": np.array([0.5, 1, 2]), "seed": 7}),
        ("PathologicalPartitioner", {"num_partitions": 3, "num_classes_per_partition": 2}),
        ("ShardPartitioner", {"num_partitions": 3, "num_shards_per_partition": 2}),
        ("InnerDirichletPartitioner", {"partition_sizes": [100, 200, 300], "alpha": 0.5}),
        ("ContinuousPartitioner", {"num_partitions": 3, "strictness": 0.7}),
        (
            "DistributionPartitioner",
            {"distribution_array": np.arange(1.0, 19).reshape(6, 3), "num_partitions": 6}
            | {"num_unique_labels_per_partition": 3, "preassigned_num_samples_per_label": 2},
        ),
    ],
)
def test_an_object_becomes_a_spec_that_deals_its_rows(library, kind, arguments):
    from datasets import Dataset

    own = getattr(library, kind)(partition_by="label", **arguments)
    spec = spec_of(own).lower()
    own.dataset = Dataset.from_dict({"label": LABELS, "row": np.arange(600)})
    expected = [list(own.load_partition(k)["row"]) for k in range(own.num_partitions)]
    assert (
        spec.startswith("flower:") and [rows.tolist() for rows in partition(spec, LABELS, len(expected), 0)] == expected
    )


def test_sorted_rows_are_shuffled_for_partitioners_that_cut_them_in_order(library):
    for own in (library.IidPartitioner(3), library.LinearPartitioner(3), library.SizePartitioner([100, 200, 300])):
        assert (spec := spec_of(own)).startswith("flower:")
        assert all(len(set(LABELS[rows])) == 6 for rows in partition(spec.lower(), LABELS, 3, 0))


def test_a_class_of_your_own_deals_as_often_as_it_is_asked(library):
    class Alternating(library.IidPartitioner):
        def load_partition(self, partition_id):
            return self.dataset.shard(3, partition_id, contiguous=False)

    spec = spec_of(Alternating(3))
    assert np.array_equal(partition(spec, LABELS, 3, 0), partition(spec, LABELS, 3, 0))
    assert spec != spec_of(Alternating(4))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("iid(num_partitions=4)", "set clients = 4"),
        ("naturalid(partition_by='writer')", "partition = natural"),
        ("dirichlet(alpha=1, seed=none)", "each process"),
        ("dirichlet", "alpha"),
        ("dirichlett(alpha=1)", "dirichletpartitioner"),
    ],
)
def test_what_cannot_be_dealt_is_refused(library, call, cause):
    with pytest.raises(InputError, match=cause):
        partition(f"flower:{call}", LABELS, 3, 0)


@pytest.mark.parametrize("call", ["", "a.b()", "iid(3)", "iid(seed=len('x'))", "iid(seed=x)", "iid("])
def test_only_a_name_and_plain_values_are_read(call):
    with pytest.raises(InputError, match="is no partitioner"):
        PARTITIONS.build(f"flower:{call}")


@pytest.mark.slow
def test_an_object_gives_one_model_over_the_network_and_on_resume(library):
    def model(out, **settings):
        own = library.DirichletPartitioner(3, "label", alpha=0.5)
        return [t.tolist() for t in api.run(partition=own, out=out, **RUN, **settings).state_dict().values()]

    model("resumed", rounds=1)
    assert model("resumed", rounds=2, resume=True) == model("network", rounds=2, engine="grpc")
