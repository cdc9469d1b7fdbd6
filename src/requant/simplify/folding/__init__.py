"""Rewrites that fold an operator into its neighbours, or give it one canonical form."""
