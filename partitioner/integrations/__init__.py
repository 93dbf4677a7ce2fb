"""Other libraries' trainers, one module for each. None of those libraries is imported unless the user has done so."""
