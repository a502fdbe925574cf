"""Reading, mixing and decontaminating problems, and turning them into prompts."""
