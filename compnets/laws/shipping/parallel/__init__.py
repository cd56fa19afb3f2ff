"""A model that is spread over several processes computes what the single one does.

- `plan.py`: what the user says, and how a batch is dealt out to the ranks.
- `ranks.py`, `rank.py`, `calls.py`: starting the processes, giving them work, and saying why one failed.
- `work.py`: what a rank, or the single model, computes on one case.
- `holdings.py`, `windows.py`: which part of the model's weights, and of its outputs, a rank has.
- `clauses.py`, `runs.py`, `sides.py`, `blame.py`: comparing the two, and saying where they part.

The ranks talk to one another through `torch.distributed` alone, as they would in training. They talk to the
process that judges through a pipe each.
"""
