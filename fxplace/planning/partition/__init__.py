"""Balances a graph of times and bytes over machines. It loads without torch."""
