"""Weight versions, from the trainers to the engines: their format, sender, store and receiver."""
