"""Language models: a Hugging Face decoder becomes prefill and decode graphs that share weights and encodings."""
