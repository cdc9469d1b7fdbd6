"""Float graph to quantized graph: statistics, then a plan, then one walk that applies it."""
