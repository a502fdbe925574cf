"""The trainer: OpenRLHF subclasses, the budget store and the loop."""
