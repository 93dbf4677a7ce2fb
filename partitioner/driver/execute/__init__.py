"""Run the tape inside the budget, and put things right when that fails."""
