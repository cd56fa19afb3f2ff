"""The Cognitive Categorical Transformer: a GPT-2 with side paths that all start at passthrough."""
