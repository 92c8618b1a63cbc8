"""A container for each episode: how one is started, reached and removed."""
