import pytest
from threadpoolctl import ThreadpoolController

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config


def test_numpy_has_one_thread_during_a_run_and_its_own_number_afterwards():
    pools, seen = ThreadpoolController().select(threading_layer="pthreads"), set()
    if not pools.info():
        pytest.skip("this NumPy has no threads of its own")

    def threads():
        return {pool["num_threads"] for pool in pools.info()}

    with pools.limit(limits=2):
        run_experiment(Config.of({"rounds": 2, "device": "cpu"}), on_round=lambda record: seen.update(threads()))
        assert seen == {1} and threads() == {2}
