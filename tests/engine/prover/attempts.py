"""The prover's own answer, which `check` does not show once the search has found a counterexample."""

from compnets.engine.profiling.profile import Profile
from compnets.engine.proving.proof import Prover
from compnets.engine.running.options import Options
from compnets.engine.running.quiet import quiet
from compnets.engine.running.sandbox import open_sandbox
from compnets.engine.searching.shapes import Shapes
from compnets.laws.choice import as_law


def proofs(subject, law, **options):
    """By name, for each clause that says what outputs read: its proof, or None."""
    law, options = as_law(law), Options(**options)
    with quiet(), open_sandbox(subject, options) as sandbox:
        profile = Profile(sandbox, law._hints())
        return {
            clause.name: Prover(profile, clause, Shapes(profile, clause), options).run().proof
            for clause in law._clauses(profile)
            if clause.reads
        }
