"""Runs: admitting, executing, cancelling and following them."""
