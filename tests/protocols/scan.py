"""SCAN, made from the grammar that Lake and Baroni (2018) give, and a recurrent model for it."""

import torch
from torch import nn

VERBS = {"walk": ["WALK"], "look": ["LOOK"], "run": ["RUN"], "jump": ["JUMP"], "turn": []}
WORDS = ["", *VERBS, "left", "right", "opposite", "around", "twice", "thrice", "and", "after"]
ACTIONS = ["START", "END", "WALK", "LOOK", "RUN", "JUMP", "LEFT", "RIGHT"]


def commands():
    """Each command, with its actions."""
    phrases = {verb: act for verb, act in VERBS.items() if act}
    for verb, act in VERBS.items():
        for side in ("left", "right"):
            turn = [side.upper()]
            phrases[f"{verb} {side}"] = turn + act
            phrases[f"{verb} opposite {side}"] = 2 * turn + act
            phrases[f"{verb} around {side}"] = 4 * (turn + act)
    repeats = {"": 1, " twice": 2, " thrice": 3}
    clauses = {phrase + word: n * acts for phrase, acts in phrases.items() for word, n in repeats.items()}
    both = {f"{a} and {b}": clauses[a] + clauses[b] for a in clauses for b in clauses}
    return clauses | both | {f"{a} after {b}": clauses[b] + clauses[a] for a in clauses for b in clauses}


def as_tensors(table):
    def padded(rows, pad):
        return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, pad)

    source = padded([[WORDS.index(word) for word in command.split()] for command in table], 0)
    targets = padded([[ACTIONS.index(act) for act in (*acts, "END")] for acts in table.values()], -100)
    before = nn.functional.pad(targets[:, :-1].clamp(min=0), (1, 0))
    return {"input_ids": source, "decoder_input_ids": before}, targets


def exact_match(logits, targets):
    """While the model is right, the teacher's actions are its own, so this is greedy decoding's score."""
    return ((logits.argmax(-1) == targets) | (targets < 0)).all(1).double().mean()


class Seq2Seq(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.words, self.actions = nn.Embedding(len(WORDS), width), nn.Embedding(len(ACTIONS), width)
        self.encoder, self.decoder = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.head = nn.Linear(width, len(ACTIONS))

    def forward(self, input_ids, decoder_input_ids):
        _, state = self.encoder(self.words(input_ids.flip(1)))
        return self.head(self.decoder(self.actions(decoder_input_ids), state)[0])
