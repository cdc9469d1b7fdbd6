"""Choose each layer's precision: the cheapest program that meets a budget."""
