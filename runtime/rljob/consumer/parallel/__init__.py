"""How a model is divided among a role's ranks."""
