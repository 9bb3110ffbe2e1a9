"""What model calls use: counting it, storing it, and giving it as tokens and as money."""
