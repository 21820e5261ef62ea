"""`Tracker`: the stateful shell around `inference`."""
