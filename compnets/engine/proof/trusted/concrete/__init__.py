"""Proving what each output may read, by abstract interpretation of one forward pass.

docs/proofs.md gives the method and what it assumes. The trusted core is `shadow` (what is known of an
element), `memory` (shadows by storage), `interpreter` (one operator at a time), `rules` and `routing`.
`holdings` says which tensors are constants. `escapes`, `refusals` and `state` end a proof that operators
alone cannot justify, and `tracing` puts it all together.
"""

from compnets.engine.proof.trusted.concrete.leads import Leads
from compnets.engine.proof.trusted.concrete.tracing import Reach, Trace, stand_ins, trace
from compnets.engine.proof.trusted.holdings import History
from compnets.engine.proof.trusted.stops import Place, Stop

__all__ = ["History", "Leads", "Place", "Reach", "Stop", "Trace", "stand_ins", "trace"]
