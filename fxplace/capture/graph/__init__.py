"""Turns the raw trace into a functional, labelled joint graph."""
