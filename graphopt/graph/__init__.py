"""A model in memory: its dataflow and shapes, and drafting and editing nodes."""
