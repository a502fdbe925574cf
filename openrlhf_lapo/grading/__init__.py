"""Turns a response into a verdict: finds its boxed answer and compares it with the gold answer."""
