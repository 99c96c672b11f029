"""Diagnosis of training problems.

`context` computes measurements of a model and its run, the check modules turn those into findings, and `diagnose` runs
the checks and orders root causes before their symptoms.
"""
