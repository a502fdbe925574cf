"""The trainer: OpenRLHF subclasses, the budget store, the loop and the run folder."""
