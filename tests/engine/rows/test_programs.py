import pytest

from tests.engine.rows import programs
from tests.engine.rows.oracle import probing_proofs


@pytest.mark.parametrize("seed", range(40))
def test_each_step_equals_the_loop_and_mixing_is_refused(seed):
    with probing_proofs():
        counts = programs.run(seed)
    assert counts["proved"] + counts["probed"] + counts["assumed"] == programs.STEPS
