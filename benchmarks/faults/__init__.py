"""A black-box test of what a server does in crashes, in races and with bad input."""
