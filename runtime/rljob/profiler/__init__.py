"""Sweeps that measure ways to run a job, the recommendation that follows from them, and estimates of memory."""
