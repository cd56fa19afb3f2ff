"""The trusted core. A wrong line in this folder could make a false proof, and one elsewhere could not."""
