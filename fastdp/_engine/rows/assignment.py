"""Gives every site its layout: by proof where the rules reach, and else by the probe.

Only two findings of the probe outlast a step, each for one exact graph: that a guess or a
declaration held, and the layouts inside a compiled graph.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from fastdp._engine import graph, input_marks, refusals
from fastdp._engine.objective import Objective
from fastdp._engine.rows import proof_cache
from fastdp._engine.rows.boundary import Boundary, find_boundary
from fastdp._engine.rows.claims import CheckedGraph, Claims, forms_of
from fastdp._engine.rows.compiled import CompiledLayouts
from fastdp._engine.rows.declaration import Declaration
from fastdp._engine.rows.layouts import SILENT, Regular
from fastdp._engine.rows.order import check_order
from fastdp._engine.rows.probe import Probe
from fastdp._engine.rows.proof import Proof
from fastdp._engine.rows.proved_rows import ProvedRows
from fastdp._torch_compat import nodes

# How a layout is known. docs/rows.md says what each means.
PROVED, PROBED, DECLARED, ASSUMED = "proved", "probed", "declared", "assumed"
_MOST_GRAPHS = 256
_NONE_COMPILED = CompiledLayouts()


class AssignedRows(NamedTuple):
    """A graph in which every site has its layout."""

    objective: Objective
    boundary: Boundary
    compiled: CompiledLayouts
    # How the layouts of a parameter's sites are known, by its id, unless all are proved.
    known: dict[int, str]


class RowAssigner:
    """Assigns the rows of one clipper's graphs."""

    def __init__(self) -> None:
        self._proofs = proof_cache.ProofCache()
        self._graphs: dict[Hashable, CheckedGraph] = {}
        # The forms of the inputs that a larger batch has shown to have a row for each sample.
        self._inputs: set[Hashable] = set()
        # The graphs whose first site has shown where the samples are beyond doubt.
        self._anchored: set[Hashable] = set()

    def assign_rows(self, objective: Objective, owners: Any = None) -> AssignedRows:
        """Sets the `layout` of each site, or refuses a graph that cannot be clipped exactly."""
        objective.check_leaves(self._inputs)
        survey, samples = objective.survey, objective.samples
        graph.refuse_reentrant_checkpoints(survey)
        declaration = None if owners is None else Declaration(owners, samples, survey.sites)
        if samples < 2 or not survey.edges:
            for site in survey.sites:
                empty = samples == 0 or 0 in site.shape
                site.layout = SILENT if empty else Regular(0, 1, 1, site.shape[0])
            return AssignedRows(objective, find_boundary(objective), _NONE_COMPILED, {})
        has_claims = declaration is not None or survey.opaque or survey.draws_anew
        cached = None if has_claims else self._proofs.look_up(objective)
        if cached and (boundary := cached.recall()):
            objective.check_anchor(self._anchored)
            return AssignedRows(objective, boundary, _NONE_COMPILED, {})
        if len(self._graphs) + len(self._anchored) > _MOST_GRAPHS:
            self._graphs.clear()
            self._anchored.clear()
        checked = CheckedGraph()
        if has_claims:
            checked = self._graphs.setdefault(graph.fingerprint(survey), checked)
        proof, compiled, known = _prove_and_probe(objective, declaration, checked)
        check_order(objective)
        objective.check_anchor(self._anchored)
        boundary = find_boundary(objective)
        self._inputs.update(map(input_marks.form_of, objective.inputs.values()))
        if cached and not known:
            cached.keep(proof, boundary)
        return AssignedRows(objective, boundary, compiled, known)


def _prove_and_probe(
    objective: Objective, declaration: Declaration | None, checked: CheckedGraph
) -> tuple[Proof, CompiledLayouts, dict[int, str]]:
    """Sets every layout. Returns the proof, the compiled sites' layouts, and how each is known."""
    rows = ProvedRows(objective, declaration, checked.refuted(objective))
    if not (rows.declared or rows.proof.opaque or objective.survey.draws_anew):
        _probe_the_rest(objective, rows)
        return rows.proof, _NONE_COMPILED, _known(rows)
    claims = checked.claims_of(objective, rows)
    claims.compiled.probed = None
    # A small batch can hide mixing that a much larger one shows.
    is_confirmed = objective.samples <= 2 * claims.largest_batch
    if is_confirmed and claims.compiled.can_be_assumed():
        _probe_the_rest(objective, rows)
        return rows.proof, claims.compiled, _known(rows)
    claimed = [site for site in objective.survey.sites if site.layout not in (None, SILENT)]
    probe = Probe(objective, rows.unproved, claimed, rows.proof.guesses)
    if refuted := probe.contradicted.difference(claimed):
        checked.refute(objective, refuted)
        return _prove_and_probe(objective, declaration, checked)
    for site in (site for site in claimed if site in probe.contradicted):
        if rows.declared:
            raise refusals.contradicted(objective.slot(site.leaves[0]))
        raise objective.mixed(site.leaves[0], refusals.MIXED_LATER)
    is_settled = _confirm(objective, rows, probe, claims)
    return rows.proof, claims.compiled, _known(rows, ASSUMED if is_settled else PROBED)


def _take_layouts(rows: ProvedRows, probe: Probe) -> dict[Any, Any]:
    """Sets the layouts that the probe has read, and returns those of compiled sites."""
    found = probe.layouts()
    for site in rows.unproved:
        site.layout = found.pop(site, SILENT if site.on_data else None)
    return found


def _probe_the_rest(objective: Objective, rows: ProvedRows) -> None:
    leaves = [*rows.doubtful_inputs, *(leaf for site in rows.unproved for leaf in site.leaves)]
    if leaves:
        distinct = list({id(leaf): leaf for leaf in leaves}.values())
        _take_layouts(rows, Probe(objective, rows.unproved, leaves=distinct))


def _confirm(objective: Objective, rows: ProvedRows, probe: Probe, claims: Claims) -> bool:
    """Takes a probe that contradicted no claim. Returns whether compiled layouts can be reused."""
    found = _take_layouts(rows, probe)
    is_settled = claims.compiled.learn(found, objective.reached.values() if found else ())
    if found:
        # Under a backend such as "eager", each compiled site is a custom function of its own.
        hosts = [node for node in rows.proof.opaque if nodes.is_compiled(node)] or rows.proof.opaque
        is_settled &= not any(None in forms_of(node, rows.proof.opaque[node]) for node in hosts)
    # Of more samples than there are sequences, two must share one.
    sequences = rows.declaration.sequences if rows.declaration else 1
    if is_settled and probe.has_seen(rows.declared, sequences + 1):
        claims.largest_batch = max(claims.largest_batch, objective.samples)
    return is_settled


def _known(rows: ProvedRows, opaque: str = ASSUMED) -> dict[int, str]:
    """How the layouts of each parameter's sites are known, by its id, unless all are proved."""
    proof, found = rows.proof, dict[int, str]()
    for how, starts in ((PROBED, proof.probed), (opaque, proof.opaque), (DECLARED, rows.declared)):
        for node in graph.behind(starts):
            if type(node) is nodes.LEAF:
                found[id(node.variable)] = how
    found.update((id(leaf), PROBED) for site in rows.unproved for leaf in site.leaves)
    return found
