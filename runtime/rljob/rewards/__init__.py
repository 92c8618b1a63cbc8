"""Scores episodes. Reward processes import this package, so it imports nothing itself."""
