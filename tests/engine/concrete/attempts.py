"""The prover's own answer, which `check` does not show once the search has found a counterexample."""

from compnets.engine.law import Pattern
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.prove import prove
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.quiet import quiet
from compnets.engine.sandbox.sandbox import open_sandbox
from compnets.engine.search.shapes import Shapes
from compnets.laws.choice import as_law


def proofs(subject, law, **options):
    """By name, for each clause that says what outputs read: its proof, or None."""
    law, options = as_law(law), Options(**options)
    with quiet(), open_sandbox(subject, options) as sandbox:
        profile = Profile(sandbox, law._hints()).for_one_law()
        profile = (law._needs_the_sense and profile.with_mask()) or profile
        return {
            clause.name: prove(profile, clause, Shapes(profile, clause.scope)).proof
            for clause in law._clauses(profile)
            if isinstance(clause, Pattern)
        }
