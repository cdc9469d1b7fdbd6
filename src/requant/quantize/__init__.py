"""Float graph to quantized graph: statistics, then a plan, then one pass that applies it."""
