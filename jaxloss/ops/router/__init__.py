"""Sums over a router's tokens: probabilities, choices and squared log-normalisers."""
