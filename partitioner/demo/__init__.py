"""`partitioner demo`: a small GPT, trained eagerly and then inside a budget."""
