"""What is judged: a model, its example call and its named axes."""
