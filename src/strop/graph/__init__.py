"""The model as a graph: its operators, its passes, and its division into kernels."""
