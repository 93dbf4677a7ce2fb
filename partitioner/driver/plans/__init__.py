"""What one compiled step remembers: its budgets, its graphs, their policies and their code."""
