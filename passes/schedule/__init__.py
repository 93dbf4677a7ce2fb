"""From a graph and a policy to checked instructions, and to the Python that issues them."""
