"""What a compile found: accuracy, cost, and where both go."""
