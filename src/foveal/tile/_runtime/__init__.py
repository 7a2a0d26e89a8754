"""Launching: arguments, compiling, the interpreter and autotuning."""
