"""Faster ways to run the shipped networks on the CPU. Tests hold each equal to the plain code."""
