"""Length-adaptive policy optimisation on OpenRLHF's GRPO path."""
