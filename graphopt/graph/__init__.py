"""A model in memory: its dataflow and shapes, drafting and editing nodes, opsets and surgery."""
