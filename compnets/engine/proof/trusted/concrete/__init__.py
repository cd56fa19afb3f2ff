"""Proving what each output may read, by abstract interpretation of one forward pass.

docs/proofs.md gives the method and what it assumes. The trusted core is `shadow` (what is known of an
element), `memory` (shadows by storage), `interpreter` (one operator at a time), `rules` and `routing`.
`escapes` and `refusals` end a proof that operators alone cannot justify, and `tracing` puts it all together.
The modules one folder up serve both provers.
"""

from compnets.engine.proof.trusted.concrete.leads import Leads
from compnets.engine.proof.trusted.concrete.tracing import Reach, ReachTrace, stand_ins, trace
from compnets.engine.proof.trusted.holdings import Precedents
from compnets.engine.proof.trusted.stops import Place, Stop

__all__ = ["Leads", "Place", "Precedents", "Reach", "ReachTrace", "Stop", "stand_ins", "trace"]
