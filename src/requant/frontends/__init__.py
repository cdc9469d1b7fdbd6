"""Model formats become float graphs."""
