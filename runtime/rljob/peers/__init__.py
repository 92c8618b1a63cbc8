"""`rljob import`: makes an RLJob of the settings of verl or TRL. It imports neither of them, nor torch."""
