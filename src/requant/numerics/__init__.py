"""Number formats and fixed-point arithmetic. Nothing here knows of graphs."""
