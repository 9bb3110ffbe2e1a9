"""Accepting, queueing, cancelling and following runs."""
