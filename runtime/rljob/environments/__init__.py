"""Environments that speak for published ones. Each checks its arguments when it is made, which the preflight tries."""
