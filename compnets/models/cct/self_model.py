"""The Yoneda self-model, the needs dashboard and the concordance gate. They read the stream detached."""

import torch
from torch import Tensor, nn

from compnets.models.cct.trace import Trace, normed, zeroed

PROBES = 8
NEEDS = ("autonomy", "competence", "relatedness")


class SelfModel(nn.Module):
    """A forward GRU tells the story so far, and from it predicts how the next state will meet each probe."""

    def __init__(self, width: int, narrative: int) -> None:
        super().__init__()
        self.probes = nn.Parameter(torch.randn(PROBES, width) / width**0.5)
        self.narrative = nn.GRU(width, narrative, batch_first=True)
        self.expect = nn.Linear(narrative, PROBES)

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:
        given = normed(hidden.detach())
        start = trace.before.get("narrative", given.new_zeros(given.shape[0], 1, self.narrative.hidden_size))
        story = self.narrative(given, start.transpose(0, 1).contiguous())[0].to(
            given.dtype
        )  # [B, T, narrative]
        expected = self.expect(torch.cat([start, story[:, :-1]], dim=1)).log_softmax(-1)
        actual = (given @ self.probes.T).log_softmax(-1)  # [B, T, probes]
        trace.signals["narrative"], trace.after["narrative"] = story, story[:, -1:]
        trace.signals["competence"] = (-_divergence(actual, expected)).exp()
        if "self-model" in trace.wanted:  # with the target detached, or the probes would collapse
            trace.note("self-model", _divergence(actual.detach(), expected))
        return hidden


def _divergence(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual.exp() * (actual - expected)).sum(-1)


class Dashboard(nn.Module):
    """Running means of how far a state has left its embedding, was foreseen, and resembles earlier ones."""

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:
        given, alike = normed(hidden.detach()), nn.functional.cosine_similarity
        autonomy = 1 - alike(given, normed(trace.hidden[0].detach()), dim=-1)
        competence = trace.signals.get("competence", torch.zeros_like(autonomy))
        needs = torch.stack(
            [autonomy, competence, alike(given, given.cumsum(1), dim=-1)], dim=-1
        )  # [B, T, 3]
        counts = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
        trace.signals["needs"] = needs.cumsum(1) / counts[:, None]
        for name, values in zip(NEEDS, needs.unbind(-1), strict=True):
            if name in trace.wanted:
                trace.note(name, values)
        return hidden


class Concordance(nn.Module):
    """Scales each feature by 0 to 2, from the needs and the narrative. It starts at 1."""

    def __init__(self, width: int, narrative: int) -> None:
        super().__init__()
        self._sizes = {"needs": len(NEEDS), "narrative": narrative}
        self.gate = zeroed(len(NEEDS) + narrative, width)

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:
        signals = []
        for name, size in self._sizes.items():  # a bypassed component's signal is zero
            signals.append(trace.signals.get(name, hidden.new_zeros(*hidden.shape[:2], size)))
        scale: Tensor = 2 * self.gate(torch.cat(signals, dim=-1)).sigmoid()
        return hidden * scale
