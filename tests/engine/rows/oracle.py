"""Has the probe test every layout that a proof gives, and counts a step's backward passes."""

import contextlib
from unittest import mock

from fastdp._engine.objective import Objective
from fastdp._engine.rows.assignment import RowAssigner
from fastdp._engine.rows.probe import Probe


@contextlib.contextmanager
def probing_proofs():
    assign = RowAssigner.assign_rows

    def checked(assigner, objective, *args):
        rows = assign(assigner, objective, *args)
        if objective.samples > 1 and objective.survey.sites:
            claimed = [site for site in objective.survey.sites if site.layout is not None]
            assert not Probe(objective, (), claimed).contradicted, "the probe contradicts a layout"
        return rows

    with mock.patch.object(RowAssigner, "assign_rows", checked):
        yield


def passes_of(clipper, losses, **options):
    """Runs `clipper.backward`, and returns how many backward passes that took."""
    with mock.patch.object(
        Objective, "backward", autospec=True, side_effect=Objective.backward
    ) as run:
        clipper.backward(losses, **options)
    return run.call_count


def layouts_of(clipper):
    return {entry.parameter: entry.layout for entry in clipper.plan}
