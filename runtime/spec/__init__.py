"""Descriptions of data, which the passes share with the runtime. Nothing here holds a tensor of a step."""
